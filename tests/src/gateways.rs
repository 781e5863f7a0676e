//! Three nodes on one switch, with a real API server on the first. The other two have the label `role=egress`.

use serde_json::json;

use crate::{
    kube::{Cluster, NODE_NAME, launcher},
    lab::{
        Byway, Dual, Host, Lab, Pod,
        addresses::{NODE, PUBLIC},
        report, wait_for, wait_until,
    },
};

pub const FLOATING: Dual = NODE.sibling(100);
pub const PORT: u16 = 9944;
pub const NAMESPACE: &str = "default";

pub struct Node {
    pub byway: Byway,
    pub name: String,
    pub address: Dual,
    pub host: Host,
}

pub struct Fleet {
    pub nodes: [Node; 3],
    /// On the first node.
    pub pod: Pod,
    pub cluster: Cluster,
    pub lab: Lab,
}

/// The exit `partner`, with `fields` beside its `gateway`, and a route for [`PUBLIC`] with `more`.
pub fn config(fields: &str, more: &str) -> String {
    let Dual { v4, v6 } = PUBLIC;
    format!(
        "exits: {{partner: {{gateway: role=egress, {fields}}}}}\nroutes: [{{name: partner, match: [{v4}, '{v6}'], via: partner, {more}}}]\n"
    )
}

pub fn source(Dual { v4, v6 }: Dual) -> String {
    format!("source: [{v4}, '{v6}']")
}

impl Fleet {
    /// No agent runs yet. `lab` must have a switch.
    pub fn new(lab: Lab) -> Self {
        let cluster = Cluster::start(&lab);
        let nodes = [0, 1, 2].map(|index| {
            let (name, address) = (format!("node{}", index + 1), NODE.sibling(2 + index));
            let host = if name == NODE_NAME {
                lab.node.clone()
            } else {
                lab.node(&name, 2 + index)
            };
            let mut byway = Byway::on(
                &host,
                &lab,
                &["--kube", "--namespace", NAMESPACE, "--node-name", &name],
            );
            byway.launcher = launcher(&cluster.kubeconfig());
            Node {
                byway,
                name,
                address,
                host,
            }
        });
        let object = |node: &Node| {
            let labels = json!({"role": if node.name == NODE_NAME { "worker" } else { "egress" }});
            let addresses = json!([{"type": "InternalIP", "address": node.address.v4}]);
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name, "labels": labels}, "status": {"addresses": addresses}})
        };
        cluster.kubectl(&format!("delete node {NODE_NAME}"));
        cluster.apply(
            &json!({"apiVersion": "v1", "kind": "List", "items": nodes.each_ref().map(object)}),
        );
        Self {
            nodes,
            pod: lab.pod(),
            cluster,
            lab,
        }
    }

    pub fn apply(&self, config: &str) {
        self.cluster
            .apply_routes(NAMESPACE, "routes", &[("routes", config)]);
    }

    /// Returns once every node has the exit up and knows that both gateways are.
    pub fn start(mut self, config: &str) -> Self {
        self.apply(config);
        let agents = self.nodes.each_ref().map(|it| it.byway.spawn_agent());
        for (node, agent) in self.nodes.iter_mut().zip(agents) {
            node.byway.adopt(agent);
        }
        self.nodes[0].byway.wait_for_pod(&self.pod);
        self.wait_until_sound();
        self
    }

    #[track_caller]
    pub fn wait_until_sound(&self) {
        for node in &self.nodes {
            wait_until(&format!("{} has both gateways", node.name), || {
                let sound = node
                    .gateways()
                    .into_iter()
                    .filter(|it| ["active", "standby"].contains(&&*it.state));
                node.exit().up && sound.count() == 2
            });
        }
    }

    /// The index of the only gateway that the first node uses.
    #[track_caller]
    pub fn holder(&self) -> usize {
        wait_for("one gateway is active", || {
            let gateways = self.nodes[0].gateways();
            let [active] = &Vec::from_iter(gateways.iter().filter(|it| it.state == "active"))[..]
            else {
                return None;
            };
            self.nodes.iter().position(|it| it.name == active.node)
        })
    }

    /// The node keeps its carrier, and hears nobody.
    pub fn cut_off(&self, index: usize) {
        self.lab.switch().ip(&format!(
            "link set {} nomaster",
            self.nodes[index].host.name()
        ));
    }

    pub fn reconnect(&self, index: usize) {
        self.lab.switch().ip(&format!(
            "link set {} master lan",
            self.nodes[index].host.name()
        ));
    }

    pub fn cut_power(&mut self, index: usize) {
        self.cut_off(index);
        self.nodes[index].byway.lose_memory();
    }

    pub fn power_on(&mut self, index: usize) {
        self.reconnect(index);
        self.nodes[index].byway.start();
        self.wait_until_sound();
    }
}

impl Node {
    pub fn exit(&self) -> report::Exit {
        let mut exits = self.byway.exits().into_iter();
        exits.find(|it| it.name == "partner").expect("the exit")
    }

    pub fn gateways(&self) -> Vec<report::Gateway> {
        self.exit()
            .gateway
            .map(|it| it.gateways)
            .unwrap_or_default()
    }
}
