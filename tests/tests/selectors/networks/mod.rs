//! The same promises on every kind of pod network, with a route like `deploy/examples/git.yaml`.

mod calico;
mod cilium;
mod open_vswitch;
mod promises;

use byway_tests::{harness::Guest, scenarios, vm};

use crate::support::*;

/// Routed by name, and served only behind the exit.
const GIT: &str = "git.example.com";
/// Each has a virtual IP, whose route lists a port that no test uses. They lead to [`SECOND`] and [`THIRD`].
const VIRTUAL: [&str; 2] = ["second.example.com", "third.example.com"];

/// A ready agent, a pod that the route selects and one that it does not.
struct Node {
    selected: Pod,
    other: Pod,
    scene: Scene,
}

impl Node {
    fn new(network: PodNetwork) -> Self {
        let mut scene = Scene::new(network);
        let dns = &scene.lab.dns;
        dns.set(GIT, &PRIVATE.both());
        dns.set(VIRTUAL[0], &SECOND.both());
        dns.set(VIRTUAL[1], &THIRD.both());
        let from = format!("from: {{namespaces: {}, labels: app=git}}", scene.blue);
        let matches = json!([GIT, PRIVATE_NET.v4, PRIVATE_NET.v6, PUBLIC.v4, PUBLIC.v6]);
        let routes = config(&[
            &format!("name: git, match: {matches}, {from}, via: tunnel"),
            &format!("match: {VIRTUAL:?}, address: virtual, ports: 443, via: tunnel"),
        ]);
        scene.start(&routes.replace("  spare: {interface: exit1}\n", ""));
        Self {
            selected: started(&scene, scene.lab.unplugged_pod(), "git"),
            other: started(&scene, scene.lab.unplugged_pod(), "web"),
            scene,
        }
    }
}

/// As at the moment when its first container starts: the runtime has recorded it, and its status has no address.
fn started(scene: &Scene, pod: Pod, app: &str) -> Pod {
    let object = scene.schedule(&scene.blue, app);
    pod.plug();
    scene.record(&object, pod.cni_result());
    scene.wait_for_identity(&pod, &object);
    pod
}

/// Also where the network does not masquerade.
#[track_caller]
fn assert_on_the_internet(sender: &Host, to: Dual) -> Vec<Connection> {
    let connect = |(family, transport)| {
        let connection = connected(sender, transport, to.at(family, PORT));
        assert_eq!(connection.seen.host, "internet", "{transport:?} {family:?}");
        connection.echo(1000).unwrap();
        connection
    };
    families_and_transports().map(connect).into()
}

macro_rules! on_each_network {
    ($promises:tt on $($module:ident: $network:ident,)*) => {
        $(on_each_network!($module $network $promises);)*
        on_each_network!($promises);
    };
    ($module:ident $network:ident [$($promise:ident,)*]) => {
        mod $module {$(
            #[test]
            fn $promise() {
                super::promises::$promise(&mut super::Node::new(super::$network));
            }
        )*}
    };
    ([$($promise:ident,)*]) => {
        in_the_guest!(on_cilium_netkit CiliumNetkit [$($promise)*]);
        in_the_guest!(on_routed_netkit RoutedNetkit [$($promise)*]);
        in_the_guest!(on_antrea Antrea [$($promise)*]);
        scenarios! {
            in_linux_6_12: in_a_guest(boot, Nodes::default) {
                $(on_cilium_netkit::$promise,)*
                $(on_routed_netkit::$promise,)*
                $(on_antrea::$promise,)*
                open_vswitch::traffic_that_never_leaves_the_switch_is_dropped_and_reported,
            }
        }
    };
}

macro_rules! in_the_guest {
    ($module:ident $network:ident [$($promise:ident)*]) => {
        mod $module {$(
            pub fn $promise(nodes: &mut super::Nodes) {
                super::promises::$promise(nodes.on(super::$network));
            }
        )*}
    };
}

on_each_network! {
    [
        a_new_pod_is_routed_rightly_from_its_first_packet,
        every_lookup_that_leads_to_a_routed_name_is_routed,
replies_to_inbound_connections_keep_their_path,
        what_the_policy_denies_stays_denied,
        a_forged_address_borrows_no_route,
        with_no_agent_flows_go_on_and_a_missing_hook_opens_no_leak,
    ] on
    on_ptp: Routed,
    on_bridge: Bridged,
    on_calico: Calico,
    on_azure: Azure,
    on_eks_in_ipv6_mode: EksIpv6,
    on_gvisor: Gvisor,
    on_cilium: Cilium,
    on_cilium_with_host_routing: CiliumHostRouting,
}

/// The API server stays outside, where it is fast.
fn boot(guest: Guest) {
    ControlPlane::shared().boot(guest, vm::Kernel::Linux6_12);
}

/// An agent is slow to start in a guest, so the scenarios on one network share a node.
#[derive(Default)]
struct Nodes(Option<(PodNetwork, Node)>);

impl Nodes {
    fn on(&mut self, network: PodNetwork) -> &mut Node {
        self.0.take_if(|(current, _)| *current != network);
        &mut self
            .0
            .get_or_insert_with(|| (network, Node::new(network)))
            .1
    }
}
