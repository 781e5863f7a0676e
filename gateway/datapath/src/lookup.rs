//! The programs' own lookups, made in the pinned maps.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use byway_config::Protocol;
use byway_ebpf::{
    address::{family, protocol},
    dns::{Answer, AnswerKey, NameKey},
    routing::{Destination, Prefix, Rule, RuleKey, class},
};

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
        let destinations = Trie::<Prefix, 20, Destination>::new(self.0.open("DESTINATIONS")?)?;
        let rules = Trie::<RuleKey, 12, Rule>::new(self.0.open("RULES")?)?;
        let key = Prefix::host(0, family::of(address), address.into());
        let group = destinations.get(key)?.unwrap_or_default().group;
        Ok(move |protocol, port| {
            let number = match protocol {
                Protocol::Tcp => protocol::TCP,
                Protocol::Udp => protocol::UDP,
                Protocol::Ping => protocol::PING,
            };
            let of = |class| rules.get(RuleKey::new(RuleKey::ONE_PORT, group, class, number, port));
            Ok(match of(class)? {
                None if class != class::HOST => of(class::ANY_POD)?,
                own => own,
            }
            .unwrap_or_default())
        })
    }

    pub fn answer(&self, view: u64, name: &str) -> Result<Option<Answer>> {
        let (name, padding) = (NameKey::exact(name), 0);
        Hash::new(self.0.open("ANSWERS")?)?.get(AnswerKey {
            view,
            padding,
            name,
        })
    }

    pub fn own_sockets(&self) -> Result<OwnSockets> {
        let map = Hash::new(self.0.open("OWN_SOCKETS")?)?;
        Ok(OwnSockets(Arc::new(Mutex::new(map))))
    }
}
