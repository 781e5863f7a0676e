//! The guest's lab, whose node reaches the API server outside by the guest's one network card.
//!
//! The far end of the tunnel is wireguard-go, on the router of one of the lab's exits.

use std::{fs, net::Ipv4Addr, path::PathBuf, process::Command};

use byway_tests::{
    http,
    in_cluster::API_SERVICE,
    kube,
    lab::{
        Byway, Dual, Exit, ExitKind, Family, Lab, Pod, PodNetwork, Server, Transport,
        addresses::PRIVATE, report, run, wait_for, wait_until,
    },
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    api::LEASES,
    files::{key, secret},
};

pub const HOST_END: &str = "10.8.0.1/24";
pub const PORT: u16 = 7;
pub const ENDPOINT: &str = "vpn.example.com";
pub const FIRST_ENDPOINT: Dual = Dual::new([198, 18, 1, 2], [0x2001, 0xdb8, 0x1801]);
pub const PRESHARED: u8 = 100;
/// The seeds of the keys that the far end knows. Each is also the last byte of its addresses.
pub const KEYS: [u8; 2] = [2, 3];

pub struct Scene {
    pub byway: Byway,
    pub pod: Pod,
    pub far: Exit,
    /// The key that the device is to have.
    pub key: u8,
    far_key: String,
    admin_token: String,
    authority: String,
    _server: Server,
    pub lab: Lab,
}

impl Scene {
    pub fn new(kubeconfig: PathBuf) -> Self {
        let lab = Lab::switched(PodNetwork::Routed);
        run(
            Command::new("modprobe").args(["-a", "virtio_net", "tun"]),
            "",
        );
        let card = format!("link set eth0 name api netns {}", lab.node.netns_path());
        run(Command::new("ip").args(card.split(' ')), "");
        lab.node.ip(&format!(
            "address add 10.8.0.2/24 dev api\nlink set api up\nroute add {API_SERVICE} via 10.8.0.1"
        ));
        let far = lab.absent_exit(ExitKind::WireGuard, "tunnel");
        for seed in KEYS {
            let public = run(far.router.command("wg").arg("pubkey"), &key(seed));
            let Dual { v4, v6 } = far.address.sibling(seed);
            let line = format!(
                "set {} peer {} allowed-ips {v4},{v6} preshared-key /dev/stdin",
                far.far_device(),
                public.trim()
            );
            run(
                far.router.command("wg").args(line.split(' ')),
                &key(PRESHARED),
            );
        }
        lab.dns.set(ENDPOINT, &[FIRST_ENDPOINT.v4.into()]);

        let mut byway = lab.byway(&["--node-name", "node1"]);
        let least = "setpriv --inh-caps=-all --bounding-set=-all,+net_admin,+perfmon,+bpf";
        byway.launcher = least.split(' ').map(String::from).collect();
        byway.launcher.extend(kube::launcher(&kubeconfig));
        let admins = fs::read_to_string(kubeconfig.with_file_name("kubeconfig"));
        let admins: Value = admins.expect("the kubeconfig").parse().expect("JSON");
        let text = |value: &Value| value.as_str().expect("text").to_owned();
        Self {
            byway,
            pod: lab.pod(),
            key: KEYS[0],
            far_key: far
                .router
                .run(&format!("wg show {} public-key", far.far_device())),
            admin_token: text(&admins["users"][0]["user"]["token"]),
            authority: text(&admins["clusters"][0]["cluster"]["certificate-authority"]),
            _server: Server::start(&far.servers, PRIVATE, PORT),
            far,
            lab,
        }
    }

    /// With curl, since kubectl takes seconds to start in a guest.
    #[track_caller]
    pub fn ask(&self, method: &str, path: &str, body: &Value) -> Value {
        let kind = match method {
            "PATCH" if body["kind"].is_null() => "merge-patch+json",
            "PATCH" => "apply-patch+yaml",
            _ => "json",
        };
        let mut curl = self.lab.node.command("curl");
        curl.args(["-sS", "--fail-with-body", "--noproxy", "*", "-X", method]);
        curl.args([
            "--cacert",
            &self.authority,
            "--oauth2-bearer",
            &self.admin_token,
        ]);
        curl.args(["-H", &format!("Content-Type: application/{kind}")]);
        if !body.is_null() {
            curl.args(["-d", &body.to_string()]);
        }
        curl.arg(format!("https://{API_SERVICE}:6443{path}"));
        run(&mut curl, "").parse().expect("JSON")
    }

    /// From the running agent, since a command is slow to start in a guest too.
    fn view<T: DeserializeOwned + Default>(&self, name: &str) -> T {
        let stream = http::connect(&self.lab.node, (Ipv4Addr::LOCALHOST, 9943).into());
        let answer = stream.and_then(|it| http::send(it, &format!("GET /v1/{name}"), ""));
        let answer = answer.ok().filter(|answer| answer.status == 200);
        answer.map_or_else(T::default, |it| serde_json::from_str(&it.body).expect(name))
    }

    pub fn exit(&self) -> Option<report::Exit> {
        self.view::<Vec<_>>("exits").pop()
    }

    pub fn status(&self) -> report::Status {
        self.view("status")
    }

    pub fn names(&self) -> Vec<report::Name> {
        self.view("names")
    }

    pub fn warns(&self, code: &str) -> bool {
        let status = self.status();
        status.has_code(code) || status.notes.iter().any(|it| it.code == code)
    }

    #[track_caller]
    pub fn wait_for_warning(&self, code: &str, words: &str) {
        wait_until(code, || {
            let report::Status {
                problems, notes, ..
            } = self.status();
            (problems.iter().chain(&notes)).any(|it| it.code == code && it.message.contains(words))
        });
    }

    pub fn leases(&self) -> Vec<Value> {
        let list = self.ask("GET", LEASES, &Value::Null);
        list["items"].as_array().expect("a list").clone()
    }

    pub fn store(&self, file: &str) {
        let path = "/api/v1/namespaces/byway/secrets/pool?fieldManager=test";
        self.ask("PATCH", path, &secret(&[("node.conf", file)]));
    }

    pub fn configure(&self, text: &str) {
        let path = "/api/v1/namespaces/byway/configmaps/exits?fieldManager=test";
        let metadata = json!({"name": "exits", "labels": {"byway/routes": "true"}});
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a.yaml": text}});
        self.ask("PATCH", path, &object);
    }

    /// Everything goes through the exit, the node's own traffic too: so would the tunnel's
    /// transport, if it could be captured.
    pub fn config(&self, exit: &str) -> String {
        let Dual { v4, v6 } = self.pod.address;
        format!(
            "cluster: [10.244.0.0/16, 'fd00:244::/32', 10.0.0.0/9]\n\
             exits: {{office: {{{exit}}}}}\n\
             routes:\n\
             - {{match: [0.0.0.0/0, '::/0'], via: office, from: {{cidrs: [{v4}, '{v6}'], host: true}}}}\n"
        )
    }

    pub fn file(&self) -> String {
        let Dual { v4, v6 } = self.address();
        format!(
            "[Interface]\r\nPrivateKey = {}\r\nAddress = {v4}/24, {v6}/64\r\nDNS = {}\r\n\
             PostUp = touch {}\r\n\r\n\
             [Peer]\r\nPublicKey = {}\r\nPresharedKey = {}\r\n\
             AllowedIPs = 100.64.0.0/16, ::/0\r\nEndpoint = {ENDPOINT}:51820\r\n",
            key(self.key),
            PRIVATE.v4,
            self.trace_of_post_up().display(),
            self.far_key.trim(),
            key(PRESHARED)
        )
    }

    pub fn trace_of_post_up(&self) -> PathBuf {
        self.lab.dir().join("post-up")
    }

    pub fn address(&self) -> Dual {
        self.far.address.sibling(self.key)
    }

    pub fn device(&self) -> Option<String> {
        let devices = self.lab.node.run("wg show interfaces");
        let mut devices = devices.split_whitespace();
        devices.find(|it| it.starts_with("bywg")).map(String::from)
    }

    #[track_caller]
    pub fn show(&self, what: &str) -> String {
        let device = self.device().expect("the device");
        self.lab.node.run(&format!("wg show {device} {what}"))
    }

    #[track_caller]
    pub fn wait_until_down(&self, code: &str, words: &str) {
        wait_until(code, || {
            let problem = self.exit().filter(|it| !it.up).and_then(|it| it.problem);
            problem.is_some_and(|it| it.code == code && it.message.contains(words))
        });
    }

    /// Waits until the exit is up with the scene's key, and sends through it in both families.
    #[track_caller]
    pub fn carries(&self) -> report::Exit {
        let exit = wait_for("the exit is up", || {
            let exit = self.exit()?;
            let is_now =
                exit.addresses == self.address().both() && exit.last_handshake_at.is_some();
            (exit.up && is_now).then_some(exit)
        });
        for family in Family::BOTH {
            for (transport, length) in [(Transport::Tcp, 20_000), (Transport::Udp, 1_000)] {
                let case = format!("{transport:?} in {family:?}");
                let connection = self.pod.connect(transport, PRIVATE.at(family, PORT));
                let connection = connection.expect(&case);
                assert_eq!(
                    connection.seen.from.ip(),
                    self.address().of(family),
                    "{case}"
                );
                connection.echo(length).expect(&case);
            }
        }
        self.lab.assert_no_leak();
        exit
    }
}
