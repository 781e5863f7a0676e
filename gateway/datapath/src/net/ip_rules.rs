//! Reading and changing ip rules.

use std::io;

use ipnet::IpNet;
use rtnetlink::packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    route::RouteProtocol,
    rule::{RuleAction, RuleAttribute, RuleMessage},
};

use super::{Netlink, unless};

/// What a kernel says that has no rules for a family.
const NO_RULES: [i32; 2] = [libc::EAFNOSUPPORT, libc::EOPNOTSUPP];

/// With only the selectors that byway uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct IpRule {
    pub family: AddressFamily,
    pub priority: u32,
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    pub iif: Option<String>,
    pub oif: Option<String>,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Lookup(u32),
    /// To the rule of this priority.
    Goto(u32),
}

impl IpRule {
    /// One that matches every packet.
    pub fn new(family: AddressFamily, priority: u32, action: Action) -> Self {
        Self {
            family,
            priority,
            from: None,
            to: None,
            iif: None,
            oif: None,
            action,
        }
    }

    fn read(message: RuleMessage) -> Option<Self> {
        let header = message.header;
        let mut rule = Self::new(header.family, 0, Action::Lookup(header.table.into()));
        for attribute in message.attributes {
            match attribute {
                RuleAttribute::Priority(priority) => rule.priority = priority,
                RuleAttribute::Source(it) => rule.from = IpNet::new(it, header.src_len).ok(),
                RuleAttribute::Destination(it) => rule.to = IpNet::new(it, header.dst_len).ok(),
                RuleAttribute::Iifname(name) => rule.iif = Some(name),
                RuleAttribute::Oifname(name) => rule.oif = Some(name),
                RuleAttribute::Table(table) if table != 0 => rule.action = Action::Lookup(table),
                RuleAttribute::Goto(priority) => rule.action = Action::Goto(priority),
                _ => {}
            }
        }
        matches!(header.action, RuleAction::ToTable | RuleAction::Goto).then_some(rule)
    }

    fn message(&self) -> RuleMessage {
        let mut message = RuleMessage::default();
        let (action, target) = match self.action {
            Action::Lookup(table) => (RuleAction::ToTable, RuleAttribute::Table(table)),
            Action::Goto(priority) => (RuleAction::Goto, RuleAttribute::Goto(priority)),
        };
        let header = &mut message.header;
        (header.family, header.action) = (self.family, action);
        header.src_len = self.from.map_or(0, |it| it.prefix_len());
        header.dst_len = self.to.map_or(0, |it| it.prefix_len());
        let attributes = [
            Some(RuleAttribute::Priority(self.priority)),
            Some(target),
            self.from.map(|it| RuleAttribute::Source(it.addr())),
            self.to.map(|it| RuleAttribute::Destination(it.addr())),
            self.iif.clone().map(RuleAttribute::Iifname),
            self.oif.clone().map(RuleAttribute::Oifname),
        ];
        message.attributes.extend(attributes.into_iter().flatten());
        message
    }
}

impl Netlink {
    /// Those that `is_ours` picks, of both families, in the order in which they are consulted.
    pub(super) async fn ip_rules(
        &self,
        is_ours: impl Fn(&IpRule) -> bool,
    ) -> io::Result<Vec<IpRule>> {
        let mut rules = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut request = RuleMessage::default();
            request.header.family = family;
            let messages = match self.dump(Message::GetRule(request)).await {
                Ok(messages) => messages,
                Err(error) => unless(&NO_RULES, Err(error)).map(|()| Vec::new())?,
            };
            let found = messages.into_iter().filter_map(|message| match message {
                Message::NewRule(rule) => IpRule::read(rule),
                _ => None,
            });
            // A kernel with IPv6 turned off answers with every family that it has.
            rules.extend(found.filter(|rule| rule.family == family && is_ours(rule)));
        }
        Ok(rules)
    }

    /// Adds what is missing, in order, and only then removes the other rules that `is_ours` picks,
    /// last first.
    pub(super) async fn set_ip_rules(
        &self,
        wanted: &[IpRule],
        is_ours: impl Fn(&IpRule) -> bool,
    ) -> io::Result<()> {
        let present = self.ip_rules(is_ours).await?;
        for rule in wanted.iter().filter(|rule| !present.contains(rule)) {
            let mut message = rule.message();
            // systemd-networkd removes every rule that is neither its own nor the kernel's.
            (message.attributes).push(RuleAttribute::Protocol(RouteProtocol::Kernel));
            self.create(Message::NewRule(message)).await?;
        }
        for rule in present.iter().rev().filter(|rule| !wanted.contains(rule)) {
            self.delete(Message::DelRule(rule.message())).await?;
        }
        Ok(())
    }
}
