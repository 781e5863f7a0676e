//! Real CoreDNS, set up as kubeadm and NodeLocal DNSCache do it.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
};

use crate::lab::{
    Dual, Family, Host, Lab, Pod, Process,
    addresses::{RESOLVER, SERVICE},
    wait_until,
};

/// The search list of a pod in the namespace `default`.
pub const SEARCH: &str = "default.svc.cluster.local svc.cluster.local cluster.local";
/// A Service. Every name in the namespace `many` has its address too.
pub const WEB: &str = "web.default.svc.cluster.local";
pub const WEB_ADDRESS: Dual = SERVICE.sibling(80);
pub const NODE_LOCAL: Ipv4Addr = Ipv4Addr::new(169, 254, 20, 10);

/// As `cache 30`, without the floor of five seconds that would slow the tests of freshness.
const CACHE: &str = "cache {\nsuccess 9984 30 0\ndenial 9984 30 0\n}";

/// CoreDNS in a pod, behind port 53 of [`SERVICE`]. A zone file stands in for the API server.
pub struct ClusterDns {
    pub pod: Pod,
    _process: Process,
}

impl ClusterDns {
    pub fn start(lab: &Lab) -> Self {
        Self::with_plugin(lab, "", RESOLVER.v4)
    }

    /// It forwards to a [`node_forwarder`].
    pub fn by_way_of_the_node(lab: &Lab) -> Self {
        Self::with_plugin(lab, "", NODE_LOCAL)
    }

    /// It walks [`SEARCH`] on the client's behalf, and answers the first query with the result.
    pub fn with_autopath(lab: &Lab) -> Self {
        Self::walking(lab, SEARCH)
    }

    /// As where the node's own search list has that domain.
    pub fn with_autopath_into_corp(lab: &Lab) -> Self {
        Self::walking(lab, &format!("{SEARCH} corp.example.com"))
    }

    fn walking(lab: &Lab, list: &str) -> Self {
        let search = lab.dir().join("autopath.conf");
        fs::write(&search, pod_resolv_conf(list)).expect("autopath's search list");
        Self::with_plugin(lab, &format!("autopath {}", search.display()), RESOLVER.v4)
    }

    /// Puts port 53 of `pod` behind `service`, for pods and for the node, as kube-proxy would.
    pub fn expose(lab: &Lab, service: Dual, pod: &Pod) {
        let port = "meta l4proto { tcp, udp } th dport 53";
        let (service4, service6, Dual { v4, v6 }) = (service.v4, service.v6, pod.address);
        // On a bridge the reply would not pass the node's connection tracking without masquerade.
        lab.node.nft(&format!(
            "table inet dns_{} {{
                chain service {{
                    ip daddr {service4} {port} dnat ip to {v4}
                    ip6 daddr {service6} {port} dnat ip6 to {v6}
                }}
                chain prerouting {{ type nat hook prerouting priority -100; jump service; }}
                chain output {{ type nat hook output priority -100; jump service; }}
                chain postrouting {{
                    type nat hook postrouting priority 100
                    oifname cni0 ct status dnat masquerade
                }}
            }}",
            pod.name()
        ));
    }

    pub fn address(family: Family) -> SocketAddr {
        SERVICE.at(family, 53)
    }

    fn with_plugin(lab: &Lab, plugin: &str, upstream: Ipv4Addr) -> Self {
        let (pod, zone) = (lab.pod(), lab.dir().join("cluster.local"));
        let Dual { v4, v6 } = WEB_ADDRESS;
        let records = format!(
            "$ORIGIN cluster.local.\n$TTL 30\n@ SOA ns.dns hostmaster 1 7200 1800 86400 30\n\
             {WEB}. A {v4}\n{WEB}. AAAA {v6}\n*.many.svc A {v4}\n"
        );
        fs::write(&zone, records).expect("the cluster's zone");
        let plugins = format!(
            "{plugin}\nfile {} cluster.local\nforward . {upstream}",
            zone.display()
        );
        Self::expose(lab, SERVICE, &pod);
        Self {
            _process: coredns(lab, &pod, &plugins),
            pod,
        }
    }
}

/// A cache on the node, at [`NODE_LOCAL`], in front of [`ClusterDns`].
pub fn node_local_cache(lab: &Lab) -> Process {
    on_the_node(lab, &format!("{} {{\nforce_tcp\n}}", SERVICE.v4))
}

/// A cache on the node, at [`NODE_LOCAL`], in front of the node's resolver, as dnsmasq often is.
pub fn node_forwarder(lab: &Lab) -> Process {
    on_the_node(lab, &RESOLVER.v4.to_string())
}

fn on_the_node(lab: &Lab, upstream: &str) -> Process {
    lab.node.ip(&format!("address add {NODE_LOCAL}/32 dev lo"));
    let plugins = format!("bind {NODE_LOCAL}\nforward . {upstream}");
    coredns(lab, &lab.node, &plugins)
}

/// What the kubelet writes for a pod.
pub fn pod_resolv_conf(search: &str) -> String {
    let resolver = SERVICE.v4;
    format!("search {search}\nnameserver {resolver}\noptions ndots:5\n")
}

fn coredns(lab: &Lab, host: &Host, plugins: &str) -> Process {
    let corefile = lab.dir().join(format!("Corefile-{}", host.name()));
    fs::write(
        &corefile,
        format!(".:53 {{\nerrors\n{CACHE}\n{plugins}\n}}\n"),
    )
    .expect("a Corefile");
    let mut command = host.command("coredns");
    command.arg("-conf").arg(corefile);
    let mut process = host.spawn("coredns", command);
    // It prints its version once it listens.
    wait_until("CoreDNS listens", || {
        assert_eq!(process.exit_status(), None, "{}", process.log());
        process.log().contains("CoreDNS-")
    });
    process
}
