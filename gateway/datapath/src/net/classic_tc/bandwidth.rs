//! What the CNIs' limits on a pod's bandwidth need of its interface.
//!
//! To limit what a pod sends, Calico's Felix and the CNI's bandwidth plugin both add an `ingress`
//! qdisc, and at priority 1 a u32 filter that redirects every packet to an ifb device. Felix does so
//! at any time in the pod's life. It fails beside a `clsact` qdisc, or another kind of filter at that
//! priority, and tries again only when the pod changes or Felix restarts.

use std::collections::{BTreeMap, BTreeSet};

use byway_core::endpoints::network::Link;
use ring::digest::{SHA512, digest};
use rtnetlink::packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMirror, TcActionMirrorOption, TcActionOption,
    TcFilterU32Option, TcMirror, TcMirrorActionType, TcOption,
};

/// Where both put their redirect.
pub const REDIRECT_PRIORITY: u16 = 1;
pub const OUR_PRIORITY: u16 = 2;
/// No filter after the redirect sees a packet, so it is moved behind ours.
pub const MOVED_PRIORITY: u16 = 3;

const CALICO_POD: &str = "cali";
const FELIX_IFB: &str = "bwcali";
const PLUGIN_IFB: &str = "bwp";
const LONGEST_NAME: usize = 15;
/// Devices of Calico's eBPF mode and of Cilium, which themselves need `clsact` on every pod.
const NEED_CLSACT: [&str; 2] = ["bpfin.cali", "cilium_host"];

/// The node's interfaces, whose names tell which pods have a limit or may get one.
pub struct Limits {
    names: BTreeMap<u32, String>,
    felix_ifbs: BTreeSet<String>,
    needs_clsact: bool,
}

impl Limits {
    pub fn of(links: BTreeMap<u32, Link>) -> Self {
        let names = BTreeMap::from_iter(links.into_values().map(|it| (it.index, it.name)));
        let felix_ifbs = names.values().filter(|name| name.starts_with(FELIX_IFB));
        Self {
            felix_ifbs: felix_ifbs.cloned().collect(),
            needs_clsact: names.values().any(|it| NEED_CLSACT.contains(&it.as_str())),
            names,
        }
    }

    /// Whether Felix may come to limit the pod, perhaps while no agent runs.
    pub fn may_come(&self, ifindex: u32) -> bool {
        let name = self.names.get(&ifindex);
        let is_calicos = name.is_some_and(|name| name.starts_with(CALICO_POD));
        (is_calicos && !self.needs_clsact) || self.was_tried(ifindex)
    }

    /// Felix first makes the ifb device, which it names by a hash, and leaves it if it fails.
    pub fn was_tried(&self, ifindex: u32) -> bool {
        let ifb_of = |name: &String| {
            let hash = digest(&SHA512, name.as_bytes());
            let hex: String = hash.as_ref().iter().map(|it| format!("{it:02x}")).collect();
            format!("{FELIX_IFB}{}", &hex[..LONGEST_NAME - FELIX_IFB.len()])
        };
        !self.needs_clsact
            && !self.felix_ifbs.is_empty()
            && (self.names.get(&ifindex)).is_some_and(|it| self.felix_ifbs.contains(&ifb_of(it)))
    }

    /// If a filter with these options is a limit's redirect, the options that make another like it.
    pub fn copy_of_redirect(&self, options: &[TcOption]) -> Option<Vec<TcOption>> {
        let (mut copy, mut takes_all, mut redirects) = (Vec::new(), false, false);
        for option in options {
            match option {
                TcOption::U32(TcFilterU32Option::Selector(selector)) => {
                    takes_all = selector.keys.iter().all(|key| key.mask == 0);
                    copy.push(option.clone());
                }
                TcOption::U32(TcFilterU32Option::ClassId(_)) => copy.push(option.clone()),
                TcOption::U32(TcFilterU32Option::Action(actions)) => {
                    let [action] = &actions[..] else { return None };
                    let mirror = mirror_of(action).filter(|it| self.leads_to_limit(it))?;
                    let actions = vec![action_of(mirror.clone())];
                    copy.push(TcOption::U32(TcFilterU32Option::Action(actions)));
                    redirects = true;
                }
                _ => {}
            }
        }
        (takes_all && redirects).then_some(copy)
    }

    fn leads_to_limit(&self, mirror: &TcMirror) -> bool {
        let is_ifb = |name: &String| name.starts_with(FELIX_IFB) || name.starts_with(PLUGIN_IFB);
        mirror.eaction == TcMirrorActionType::EgressRedir
            && self.names.get(&mirror.ifindex).is_some_and(is_ifb)
    }
}

fn mirror_of(action: &TcAction) -> Option<&TcMirror> {
    let options = action.attributes.iter().find_map(|it| match it {
        TcActionAttribute::Options(options) => Some(options),
        _ => None,
    });
    options?.iter().find_map(|option| match option {
        TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror)) => Some(mirror),
        _ => None,
    })
}

fn action_of(mut mirror: TcMirror) -> TcAction {
    // Zero has the kernel make a new action.
    mirror.generic.index = 0;
    let parameters = TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror));
    let mut action = TcAction::default();
    action.attributes = vec![
        TcActionAttribute::Kind(TcActionMirror::KIND.to_owned()),
        TcActionAttribute::Options(vec![parameters]),
    ];
    action
}
