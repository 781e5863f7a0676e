//! Why a packet was dropped.

/// The size of `DROPS`, with room for later reasons.
pub const MAX_REASONS: u32 = 64;

macro_rules! reasons {
    ($($variant:ident $name:literal $meaning:literal,)*) => {
        /// The counters outlast an upgrade, so new reasons go last.
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $(#[doc = $meaning] $variant,)*
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => $meaning,)*
                }
            }
        }
    };
}

reasons! {
    ExitDown "exit_down" "No exit of the route is up with an address of that family.",
    BrokenRoute "broken_route" "The route has an error and no last good version.",
    NoTarget "no_target" "The route's `to` has no usable address of that family.",
    UnidentifiedPod "unidentified_pod" "The route depends on the pod, which is not identified.",
    TooBig "too_big" "The packet exceeds the exit's MTU; the sender was told.",
    TableFull "table_full" "The flow table is full.",
    NoFreePort "no_free_port" "No source port is free towards that server and port.",
    FlowGone "flow_gone" "The connection's flow has expired or was ended.",
    NoRoute "no_route" "No route takes the packet, and the node has no default route.",
    StrayFragment "stray_fragment" "A fragment came without the first of its datagram.",
    Malformed "malformed" "The headers of a packet to a routed address cannot be read.",
    TtlExpired "ttl_expired" "A reply had no hop left to reach the pod.",
    KernelRefused "kernel_refused" "The kernel could not change the packet, as when short of memory.",
    NotAllowed "not_allowed" "A team's route leads outside what its exit allows.",
    DnsFlood "dns_flood" "A sender asks for unknown routed names faster than the agent takes them.",
    Exclusive "exclusive" "The node's own routing led a pod, or a neighbour, into an exclusive exit.",
    ProxyTcpOnly "proxy_tcp_only" "The route's exit is a proxy, which carries only TCP.",
    ShareUsed "share_used" "The sender has its share of the flow table.",
    UplinkUnhooked "uplink_unhooked" "An uplink has no hook, so a new connection would go direct.",
    PodUnhooked "pod_unhooked" "The packet may be a flow's, and has passed no hook on its pod's interface.",
    StaleConntrack "stale_conntrack" "The firewall let a SYN out by the conntrack entry of an earlier pod.",
}
