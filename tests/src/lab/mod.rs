//! A node, its pods and the world around them, built from network namespaces.
//!
//! ```text
//!  pods                        node                          internet
//! ┌─────────────┐       ┌──────────────────┐       ┌───────────────────────────┐
//! │ 10.244.1.N  ├─veth──┤ podN        eth0 ├─veth──┤ PUBLIC_NET, the resolver  │
//! └─────────────┘       │ (routed, or      │default│ counts and refuses what   │
//!                       │  on cni0)        │ route │ comes for PRIVATE_NET     │
//!                       │ masquerade       │       └─────────────┬─────────────┘
//!                       │                  │                     ┊ WireGuard's transport
//!                       │                  │                ┌────┴───┐      ┌─────────────┐
//!                       │             exit ╞═ tun or veth ══╡ router ├─veth─┤ servers     │
//!                       └──────────────────┘                └────────┘      │ PRIVATE_NET │
//!                                                                           │ PUBLIC_NET  │
//!                                                                           └─────────────┘
//! ```
//!
//! Every link is dual stack; [`addresses`] has the plan. The namespaces have no name and no way
//! out, and last only while this process holds them, so labs run side by side and leave nothing
//! on the machine. Whatever cannot be set up panics.

pub mod addresses;
mod agent;
pub mod bpf;
mod counter;
mod dns;
mod exit;
mod follower;
pub mod frame;
mod host;
mod ipsec;
mod pod;
mod pod_network;
mod process;
pub mod report;
mod server;
mod shown;
pub mod tcx;
mod traffic;
pub mod usage;
mod wait;
mod wireguard;

use std::{
    path::Path,
    sync::atomic::{AtomicU8, Ordering},
};

use tempfile::TempDir;

use self::addresses::{INTERNET, NODE, POD_NET, PRIVATE_NET, PUBLIC_NET, RESOLVER};
pub use self::{
    addresses::{Dual, Family},
    agent::{Byway, binary},
    counter::Counter,
    dns::Dns,
    exit::{Exit, ExitKind, KERNEL_WIREGUARD},
    follower::Follower,
    host::Host,
    pod::Pod,
    pod_network::{Conntrack, IpCache, PodNetwork},
    process::{Process, Worker, find_program, run, run_line},
    server::{Seen, Server},
    shown::all_that_shows,
    traffic::{Connection, Listener, Ping, Transport, bind, echo},
    wait::{PATIENCE, eventually, wait_for, wait_until},
};
pub(crate) use self::{host::mount_new, process::show_tail};

pub struct Lab {
    pub node: Host,
    pub internet: Host,
    pub dns: Dns,
    /// Between the node and the internet, in a lab that has room for more nodes.
    switch: Option<Host>,
    pod_network: PodNetwork,
    _network_daemons: Vec<Process>,
    leaks: Counter,
    pods_made: AtomicU8,
    exits_made: AtomicU8,
    mounts: host::Mounts,
    dir: TempDir,
}

impl Default for Lab {
    fn default() -> Self {
        Self::new(PodNetwork::Routed)
    }
}

impl Lab {
    /// A node and the internet, with no pod and no exit yet.
    pub fn new(pod_network: PodNetwork) -> Self {
        Self::build(pod_network, false)
    }

    /// The same with a switch, to which [`neighbour`](Self::neighbour) and [`node`](Self::node) add hosts.
    pub fn switched(pod_network: PodNetwork) -> Self {
        Self::build(pod_network, true)
    }

    fn build(pod_network: PodNetwork, has_switch: bool) -> Self {
        let dir = TempDir::with_prefix("byway-lab-").expect("a temporary folder");
        let mounts = host::Mounts::new(dir.path());
        let node = Host::new("node", &mounts);
        let internet = Host::new("internet", &mounts);

        let switch = has_switch.then(|| Host::new("switch", &mounts));
        if let Some(switch) = &switch {
            switch.ip("link add lan up type bridge mcast_snooping 0");
            // A switch does not look into packets.
            let _ = switch
                .command("sysctl")
                .args([
                    "net.bridge.bridge-nf-call-iptables=0",
                    "net.bridge.bridge-nf-call-ip6tables=0",
                ])
                .output();
            plug(switch, &node, "eth0");
            plug(switch, &internet, "node");
        } else {
            node.wire("eth0", &internet, "node");
        }
        internet.forward();
        internet.bring_up("node", INTERNET);
        internet.answer_for(PUBLIC_NET);
        let private = format!("ip daddr {}; ip6 daddr {}", PRIVATE_NET.v4, PRIVATE_NET.v6);
        let leaks = Counter::refusing(&internet, &private);

        make_node(&node, NODE);
        internet.wait_for_link("node");

        Self {
            dns: Dns::start(&internet, (RESOLVER.v4, 53).into()),
            _network_daemons: pod_network.prepare(&node, &internet),
            node,
            internet,
            switch,
            pod_network,
            leaks,
            pods_made: AtomicU8::new(0),
            exits_made: AtomicU8::new(0),
            mounts,
            dir,
        }
    }

    /// A host with only a loopback device.
    pub fn host(&self, name: &str) -> Host {
        Host::new(name, &self.mounts)
    }

    pub fn switch(&self) -> &Host {
        self.switch.as_ref().expect("a lab with a switch")
    }

    /// A host on the switch, whose addresses end in `number`.
    pub fn neighbour(&self, name: &str, number: u8) -> Host {
        let host = self.host(name);
        plug(self.switch(), &host, "eth0");
        host.bring_up("eth0", NODE.sibling(number));
        host.route_by_default(INTERNET);
        host.wait_for_link("eth0");
        host
    }

    /// The same as a node, with the lab's kind of pod network, which must need no daemon.
    pub fn node(&self, name: &str, number: u8) -> Host {
        let node = self.host(name);
        plug(self.switch(), &node, "eth0");
        make_node(&node, NODE.sibling(number));
        assert!(self.pod_network.prepare_node(&node).is_empty());
        node
    }

    pub fn pod_on(&self, node: &Host) -> Pod {
        let pod = self.unplugged_pod().moved_to(node);
        pod.plug();
        pod
    }

    /// A running pod. The first is 10.244.1.2, the next 10.244.1.3.
    pub fn pod(&self) -> Pod {
        let pod = self.unplugged_pod();
        pod.plug();
        pod
    }

    /// A pod that has no network until [`Pod::plug`].
    pub fn unplugged_pod(&self) -> Pod {
        let number = 2 + self.pods_made.fetch_add(1, Ordering::Relaxed);
        Pod::new(self, number)
    }

    /// A working exit: the device `interface` on the node, and servers behind it.
    pub fn exit(&self, kind: ExitKind, interface: &str) -> Exit {
        let mut exit = self.absent_exit(kind, interface);
        exit.create();
        exit
    }

    /// An exit whose device is not on the node until [`Exit::create`].
    pub fn absent_exit(&self, kind: ExitKind, interface: &str) -> Exit {
        let number = 1 + self.exits_made.fetch_add(1, Ordering::Relaxed);
        Exit::new(self, kind, interface, number)
    }

    /// A ready agent that runs from `config`.
    pub fn agent(&self, config: &str) -> Byway {
        self.agent_with(config, &[])
    }

    pub fn agent_with(&self, config: &str, flags: &[&str]) -> Byway {
        let mut byway = self.byway(flags);
        byway.write_config(config);
        byway.start();
        byway
    }

    /// The product on the node, with no agent running yet.
    pub fn byway(&self, agent_flags: &[&str]) -> Byway {
        Byway::new(self, agent_flags)
    }

    /// How many packets for [`PRIVATE_NET`] have left by the default route.
    pub fn leaked(&self) -> u64 {
        self.leaks.packets()
    }

    #[track_caller]
    pub fn assert_no_leak(&self) {
        let count = self.leaked();
        assert!(
            count == 0,
            "{count} packets left by the default route:\n{}",
            self.leaks.describe()
        );
    }

    /// A folder that this process and every host see, removed with the lab.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// The lab's own bpffs. Only hosts see it.
    pub fn bpffs(&self) -> &Path {
        &self.mounts.bpffs
    }
}

fn make_node(node: &Host, address: Dual) {
    node.forward();
    node.bring_up("eth0", address);
    node.route_by_default(INTERNET);
    node.nft(&format!(
        "table inet masquerading {{
                chain postrouting {{
                    type nat hook postrouting priority srcnat
                    oifname eth0 ip saddr {} masquerade fully-random
                    oifname eth0 ip6 saddr {} masquerade fully-random
                }}
            }}",
        POD_NET.v4, POD_NET.v6
    ));
    node.wait_for_link("eth0");
}

/// The switch's port has the host's name.
fn plug(switch: &Host, host: &Host, device: &str) {
    host.wire(device, switch, host.name());
    switch.ip(&format!("link set {} master lan up", host.name()));
}
