//! One API server, and on it a release of the chart for each case. The tests play the kubelet.

use std::{fs, path::PathBuf, thread};

use base64::{Engine, prelude::BASE64_STANDARD};
use byway_tests::{
    chart::helm,
    http,
    kube::{Cluster, KUBECTL_PROXY},
    lab::{Lab, Process, addresses::NODE, binary, run, wait_for},
    node::outcome,
};
use serde_json::{Value, json};

use crate::stand_in::{self, CLIENT_ID, CLIENT_SECRET, StandIn, TAG};

pub struct ControlPlane {
    _proxy: Process,
    pub cluster: Cluster,
    pub lab: Lab,
    certificate: PathBuf,
}

impl ControlPlane {
    pub fn start() -> Self {
        let lab = Lab::default();
        let cluster = Cluster::start(&lab);
        Self {
            _proxy: cluster.start_proxy(&[]),
            certificate: stand_in::certify(&lab.internet, lab.dir()),
            cluster,
            lab,
        }
    }

    /// As the administrator. Null for 404.
    #[track_caller]
    pub fn ask(&self, request: &str, body: Value) -> Value {
        let stream = http::connect(&self.lab.node, KUBECTL_PROXY).unwrap();
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let answer = http::send(stream, request, &body).unwrap();
        match answer.status {
            404 if !request.starts_with("POST") => Value::Null,
            200..300 => answer.body.parse().unwrap(),
            _ => panic!("{request}: {answer:?}"),
        }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.ask(&format!("GET {path}"), Value::Null)
    }
}

/// `tailscale` is added to the least values that bring the controller.
pub fn render(release: &str, mut tailscale: Value) -> Result<String, String> {
    let least = json!({"enabled": true, "oauthSecret": "oauth", "tags": [TAG]});
    for (name, value) in least.as_object().unwrap() {
        let fields = tailscale.as_object_mut().unwrap();
        fields.entry(name).or_insert(value.clone());
    }
    let mut helm = helm("template");
    helm.args(["--name-template", release, "--namespace", release]);
    helm.args([
        "--no-hooks",
        "--set=taint.admissionPolicy=false,routeSets.enabled=false",
    ]);
    helm.arg(format!("--set-json=tailscale={tailscale}"));
    outcome(&mut helm)
}

pub struct Release<'a> {
    pub api: &'a ControlPlane,
    /// Also its namespace's.
    pub name: String,
    pub tailnet: StandIn,
    /// The controller's, at its next start.
    pub environment: Vec<(&'static str, String)>,
    /// As the API server holds it.
    pub deployment: Value,
    pod_labels: Value,
    dir: PathBuf,
}

impl<'a> Release<'a> {
    /// No controller runs yet.
    pub fn install(api: &'a ControlPlane, case: &str, flags: &[&str]) -> Self {
        let name = format!("byway-{case}");
        let tailnet = StandIn::start(&api.lab.internet, &api.certificate);
        let flags = [flags, &["--log=debug"]].concat();
        let keys = json!({"apiUrl": format!("https://{}", tailnet.address), "extraArgs": flags});
        let manifests = render(&name, json!({"keys": keys})).unwrap();
        api.ask(
            "POST /api/v1/namespaces",
            json!({"metadata": {"name": name}}),
        );
        let mut create = api.cluster.command();
        run(
            create.args(["create", "--validate=false", "-f", "-"]),
            &manifests,
        );

        let apps = format!("/apis/apps/v1/namespaces/{name}");
        let mut tailscaled = api.get(&format!("{apps}/daemonsets/{name}-tailscale"));
        let dir = api.lab.dir().join(&name);
        let release = Self {
            environment: vec![
                ("KUBECONFIG", dir.join("kubeconfig").display().to_string()),
                ("SSL_CERT_FILE", api.certificate.display().to_string()),
            ],
            deployment: api.get(&format!("{apps}/deployments/{name}-keys")),
            pod_labels: tailscaled["spec"]["template"]["metadata"]["labels"].take(),
            api,
            name,
            tailnet,
            dir,
        };
        fs::create_dir(&release.dir).unwrap();
        release.write("client_id", CLIENT_ID);
        release.write("client_secret", &format!("{CLIENT_SECRET}\n"));
        let kubeconfig = json!({
            "current-context": "pod",
            "contexts": [{"name": "pod", "context":
                {"cluster": "lab", "user": "pod", "namespace": release.name}}],
            "users": [{"name": "pod", "user": {"token": release.token_of(&release.deployment)}}],
            "clusters": [{"name": "lab", "cluster": {
                "server": format!("https://{}:6443", NODE.v4),
                "certificate-authority": api.cluster.certificate(),
            }}],
        });
        release.write("kubeconfig", &kubeconfig.to_string());
        release
    }

    /// A token for the account of a workload's pods.
    pub fn token_of(&self, workload: &Value) -> String {
        let account = &workload["spec"]["template"]["spec"]["serviceAccountName"];
        let path = self.path(&format!("serviceaccounts/{}/token", text(account)));
        text(&self.api.ask(&format!("POST {path}"), json!({"spec": {}}))["status"]["token"])
    }

    /// A file in the folder that stands for the mounted OAuth Secret.
    pub fn write(&self, name: &str, content: &str) {
        fs::write(self.dir.join("draft"), content).unwrap();
        fs::rename(self.dir.join("draft"), self.dir.join(name)).unwrap();
    }

    /// With the Deployment's arguments and account.
    pub fn start(&self) -> Process {
        let container = &self.deployment["spec"]["template"]["spec"]["containers"][0];
        let mount = text(&container["volumeMounts"][0]["mountPath"]);
        let arguments = container["args"].as_array().unwrap().iter();
        let mut command = self.api.lab.node.command(binary());
        command.args(arguments.map(|it| text(it).replace(&mount, self.dir.to_str().unwrap())));
        command.env_clear().env("NO_COLOR", "1");
        command.envs(self.environment.clone());
        let controller = Process::start(command, &self.dir.join("log"));
        let arguments = fs::read_to_string(format!("/proc/{}/cmdline", controller.id()));
        assert_no_secret(&arguments.unwrap());
        controller
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.join("log")).unwrap_or_default()
    }

    pub fn path(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}/{rest}", self.name)
    }

    pub fn keys_path(&self) -> String {
        self.path(&format!("secrets/{}-tailscale-keys", self.name))
    }

    fn states_path(&self) -> String {
        format!("/api/v1/namespaces/{}-tailscale/secrets", self.name)
    }

    /// A node that runs tailscaled. Its name must be unlike those of other cases.
    pub fn add_node(&self, node: &str) {
        self.api
            .ask("POST /api/v1/nodes", json!({"metadata": {"name": node}}));
        self.add_pod(node);
    }

    pub fn add_pod(&self, node: &str) {
        let pod = json!({
            "metadata": {"generateName": "tailscale-", "labels": self.pod_labels},
            "spec": {
                "nodeName": node,
                "serviceAccountName": format!("{}-tailscale", self.name),
                "containers": [{"name": "tailscale", "image": "none"}],
            },
        });
        self.api.ask(&format!("POST {}", self.path("pods")), pod);
    }

    pub fn delete_node(&self, node: &str) {
        self.api
            .ask(&format!("DELETE /api/v1/nodes/{node}"), Value::Null);
    }

    pub fn key(&self, node: &str) -> Option<String> {
        field(&self.api.get(&self.keys_path()), node)
    }

    /// Waits for a key other than `old`.
    #[track_caller]
    pub fn next_key(&self, node: &str, old: &str) -> String {
        wait_for(&format!("{node} gets a key"), || {
            self.key(node).filter(|key| key != old)
        })
    }

    /// The node's state Secret, or null.
    pub fn state(&self, node: &str) -> Value {
        self.api.get(&format!("{}/{node}", self.states_path()))
    }

    pub fn set_state(&self, node: &str, name: &str, value: &str) {
        let secret = json!({"metadata": {"name": node}, "stringData": {name: value}});
        let states = self.states_path();
        if self
            .api
            .ask(&format!("PATCH {states}/{node}"), secret.clone())
            .is_null()
        {
            self.api.ask(&format!("POST {states}"), secret);
        }
    }

    /// Waits for the node's first key, and uses it. Returns the key and the device.
    #[track_caller]
    pub fn log_in(&self, node: &str) -> (String, String) {
        let key = self.next_key(node, "");
        let device = self.tailnet.lock().register(&key, node);
        self.set_state(node, "device_id", &device);
        (key, device)
    }

    pub fn has_device(&self, id: &str) -> bool {
        self.tailnet.lock().devices.contains_key(id)
    }

    pub fn events(&self, reason: &str) -> Vec<Value> {
        let mut list = self
            .api
            .get(&self.path(&format!("events?fieldSelector=reason={reason}")));
        serde_json::from_value(list["items"].take()).unwrap()
    }

    /// Waits for an Event with these words, which must be in the log too.
    #[track_caller]
    pub fn event(&self, reason: &str, words: &str) -> Value {
        let event = wait_for(&format!("the Event {reason} with {words:?}"), || {
            let mut events = self.events(reason).into_iter();
            events.find(|event| text(&event["message"]).contains(words))
        });
        assert!(self.log().contains(&text(&event["message"])));
        event
    }
}

/// Every case ends with a search for secrets.
impl Drop for Release<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            return eprintln!("--- the log of {}\n{}", self.name, self.log());
        }
        assert_no_secret(&self.log());
        assert_no_secret(&self.api.get(&self.path("events")).to_string());
        assert_no_secret(&field(&self.api.get(&self.keys_path()), "_records").unwrap_or_default());
    }
}

#[track_caller]
fn assert_no_secret(shown: &str) {
    for start in ["tskey-", "hunter"] {
        let encoded = BASE64_STANDARD.encode(start);
        assert!(
            !shown.contains(start) && !shown.contains(&encoded),
            "{shown}"
        );
    }
}

pub fn field(secret: &Value, name: &str) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(secret["data"][name].as_str()?);
    Some(String::from_utf8(bytes.unwrap()).unwrap())
}

#[track_caller]
pub fn text(value: &Value) -> String {
    value.as_str().expect("a string").to_owned()
}
