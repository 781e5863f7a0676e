//! Other tools' rules and routes on a host.

use super::*;

/// Counts what reaches `host` for `address`; `filter` narrows it.
pub fn arrivals(host: &Host, Dual { v4, v6 }: Dual, filter: &str) -> Counter {
    Counter::new(
        host,
        &format!("ip daddr {v4} {filter}; ip6 daddr {v6} {filter}"),
    )
}

/// Adds `rule`, for packets to `address`, to the host's filter chain at `hook`.
pub fn firewall(host: &Host, hook: &str, Dual { v4, v6 }: Dual, rule: &str) {
    host.nft(&format!(
        "table inet firewall {{
            chain {hook} {{
                type filter hook {hook} priority filter
                ip daddr {v4} {rule}
                ip6 daddr {v6} {rule}
            }}
        }}"
    ));
}

/// Sends [`SERVICE`] to `backend`, as kube-proxy does.
pub fn add_service(node: &Host, backend: Dual) {
    node.nft(&format!(
        "table inet services {{
            chain prerouting {{
                type nat hook prerouting priority dstnat
                ip daddr {} dnat ip to {}
                ip6 daddr {} dnat ip6 to {}
            }}
        }}",
        SERVICE.v4, backend.v4, SERVICE.v6, backend.v6
    ));
}

/// Leaves the node a route only to the resolver and to WireGuard's peers.
pub fn remove_default_routes(node: &Host) {
    let (gateway, resolver) = (INTERNET.v4, RESOLVER.v4);
    node.ip(&format!(
        "route add 198.18.0.0/15 via {gateway}
         route add {resolver} via {gateway}
         route delete 0.0.0.0/0 dev eth0
         route delete ::/0 dev eth0"
    ));
}
