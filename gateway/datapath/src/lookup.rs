//! The programs' own lookups, made in the pinned maps.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use byway_config::Protocol;
use byway_ebpf::{
    address::{family, protocol},
    dns::{ALL_NAMES, Answer, AnswerKey, NameKey},
    routing::{Destination, Prefix, Rule, RuleKey, action, class},
};
use byway_io::clock;

use crate::{
    Inspector, OwnSockets,
    typed::{Hash, Trie},
};

impl Inspector<'_> {
    /// Gives the rule for each protocol and port of `address`. The default rule is "no route".
    pub fn rules(
        &self,
        address: IpAddr,
        class: u32,
    ) -> Result<impl Fn(Protocol, u16) -> Result<Rule> + use<>> {
        let rules = Trie::<RuleKey, 12, Rule>::new(self.0.open("RULES")?)?;
        let Destination {
            group,
            true_address,
            ..
        } = self.destination(address)?;
        Ok(move |protocol, port| {
            let number = match protocol {
                Protocol::Tcp => protocol::TCP,
                Protocol::Udp => protocol::UDP,
                Protocol::Ping | Protocol::Other => protocol::PING,
            };
            let of = |class| rules.get(RuleKey::new(RuleKey::ONE_PORT, group, class, number, port));
            let mut rule = match of(class)? {
                None if class != class::HOST => of(class::ANY_POD)?,
                own => own,
            }
            .unwrap_or_default();
            if rule.action == action::FORWARD && rule.leads_to_true_address() {
                rule.to = true_address;
            }
            Ok(rule)
        })
    }

    fn destination(&self, address: IpAddr) -> Result<Destination> {
        let destinations = Trie::<Prefix, 20, Destination>::new(self.0.open("DESTINATIONS")?)?;
        let key = Prefix::host(0, family::of(address), address.into());
        Ok(destinations.get(key)?.unwrap_or_default())
    }

    pub fn true_address(&self, virtual_ip: IpAddr) -> Result<Option<IpAddr>> {
        let found = Some(self.destination(virtual_ip)?.true_address).filter(|it| !it.is_unset());
        Ok(found.map(|it| it.to_ip(family::of(virtual_ip))))
    }

    pub fn answer(&self, view: u64, name: &str) -> Result<Option<Answer>> {
        let (name, padding) = (NameKey::exact(name), 0);
        Hash::new(self.0.open("ANSWERS")?)?.get(AnswerKey {
            view,
            padding,
            name,
        })
    }

    /// Whether the pod behind the interface counts as a DNS server, whose queries are left alone.
    pub fn serves_dns(&self, ifindex: u32) -> Result<bool> {
        let until: Option<u64> =
            Hash::new(self.0.open("DNS_SERVERS")?)?.get([ifindex.into(), ALL_NAMES])?;
        Ok(until.is_some_and(|it| clock::now().as_nanos() < it.into()))
    }

    pub fn own_sockets(&self) -> Result<OwnSockets> {
        let map = Hash::new(self.0.open("OWN_SOCKETS")?)?;
        Ok(OwnSockets(Arc::new(Mutex::new(map))))
    }
}
