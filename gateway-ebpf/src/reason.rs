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
    ExitDown "exit_down" "None of the route's exits is up and has an address in that IP family.",
    BrokenRoute "broken_route" "The route has an error and no last known good version.",
    NoTarget "no_target" "The route's `to` has no usable address in that IP family.",
    UnidentifiedPod "unidentified_pod" "The route selects only some pods, and this pod is not identified.",
    TooBig "too_big" "The packet exceeds the exit's MTU; the sender was told.",
    TableFull "table_full" "The flow table is full.",
    NoFreePort "no_free_port" "No source port is free for that server and port.",
    FlowGone "flow_gone" "The connection's flow has expired or was ended.",
    NoRoute "no_route" "No route takes the packet, and the node has no default route.",
    StrayFragment "stray_fragment" "A fragment arrived before the first fragment of its datagram, or without it.",
    Malformed "malformed" "The headers of a packet to a routed address cannot be read.",
    TtlExpired "ttl_expired" "A reply's TTL ran out before it reached the pod.",
    KernelRefused "kernel_refused" "The kernel could not change the packet, perhaps for lack of memory.",
    NotAllowed "not_allowed" "A team's route leads to an address outside its exit's `allow`.",
    DnsFlood "dns_flood" "The sender looks up new routed names faster than the agent accepts them.",
    Exclusive "exclusive" "The node's own routing sent a pod's or a neighbour's packet into an exclusive exit.",
    ProxyTcpOnly "proxy_tcp_only" "The route's exit is a proxy, which forwards only TCP.",
    ShareUsed "share_used" "The sender has used up its share of the flow table.",
    UplinkUnhooked "uplink_unhooked" "An uplink has no hook, so a new connection would go direct.",
    PodUnhooked "pod_unhooked" "The pod's interface has no hook, and the packet may belong to a flow.",
    StaleConntrack "stale_conntrack" "A SYN passed the firewall on the conntrack entry of an earlier pod with that address.",
    DnsUnroutable "dns_unroutable" "A lookup led to a routed name, and only the agent, which is down, could have routed it.",
    DnsHeld "dns_held" "A segment of DNS over TCP came while an earlier one was missing or with the agent.",
    ExitMissing "exit_missing" "The device of the flow's exit is gone, and the connection waits for its return.",
    OtherProtocol "other_protocol" "A route takes the whole destination, and byway forwards only TCP, UDP and ping.",
    OtherPort "other_port" "A UDP server answered from another port than the one that was dialled, as TFTP does.",
    GatewayForged "gateway_forged" "A packet for the gateways' port lacks the token of this cluster's agents.",
    GatewayUnready "gateway_unready" "A node sent this one a packet for an exit or an address that it does not serve.",
}
