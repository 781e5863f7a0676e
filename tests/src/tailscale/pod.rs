//! The chart's tailscale pod with no kubelet: its command, variables, volumes, account and
//! capabilities are taken from the DaemonSet in the API server.

use std::{
    collections::BTreeMap,
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

use super::show_on_panic;
use crate::{
    kube::{Cluster, NODE_NAME},
    lab::{Host, Lab, Process, addresses::NODE, wait_for},
};

pub struct TailscalePod {
    namespace: String,
    template: Value,
    node: Host,
    dir: PathBuf,
    container: Option<Process>,
}

impl TailscalePod {
    /// A new pod of the DaemonSet `byway-tailscale`, with empty scratch volumes.
    pub fn start(lab: &Lab, cluster: &Cluster, namespace: &str) -> Self {
        let query = format!("-n {namespace} get daemonset byway-tailscale -o json");
        let daemon_set: Value = serde_json::from_str(&cluster.kubectl(&query)).expect("JSON");
        let dir = tempfile::tempdir_in(lab.dir()).expect("the pod's folder");
        let mut pod = Self {
            namespace: namespace.to_owned(),
            template: daemon_set["spec"]["template"].clone(),
            node: lab.node.clone(),
            dir: dir.keep(),
            container: None,
        };
        pod.note_arguments_of(&["tailscale", "tailscaled"]);
        pod.refresh_volumes(cluster);
        pod.start_container();
        pod
    }

    /// What kubelet does about once a minute.
    pub fn refresh_volumes(&self, cluster: &Cluster) {
        for volume in list(&self.template["spec"]["volumes"]) {
            let dir = self.dir.join(text(&volume["name"]));
            fs::create_dir_all(&dir).expect("a volume");
            for (name, content) in self.files_of(volume, cluster) {
                fs::write(dir.join(".draft"), content).expect("a file in a volume");
                fs::rename(dir.join(".draft"), dir.join(name)).expect("a file in a volume");
            }
        }
    }

    /// Starts the container, or starts it again in the same pod.
    pub fn start_container(&mut self) {
        let container = &self.template["spec"]["containers"][0];
        let mut script = String::new();
        for mount in list(&container["volumeMounts"]) {
            let mut volumes = list(&self.template["spec"]["volumes"]).iter();
            let volume = volumes.find(|it| it["name"] == mount["name"]);
            let own = self.dir.join(text(&mount["name"])).display().to_string();
            let from = volume.expect("a volume")["hostPath"]["path"].as_str();
            let (from, to) = (from.unwrap_or(&own), text(&mount["mountPath"]));
            if from != to {
                assert!(to.starts_with("/var/run/"), "{to} is not the lab's own");
                script += &format!("mkdir -p '{from}' {to}; mount --bind '{from}' {to}\n");
            }
        }
        let capabilities = list(&container["securityContext"]["capabilities"]["add"]).iter();
        let capabilities = capabilities.map(|it| format!(",+{}", text(it).to_lowercase()));
        script += &format!(
            "mount --bind '{0}' '{0}'; mount -o remount,bind,ro /
             exec setpriv --no-new-privs --inh-caps=-all --bounding-set=-all{1} \"$@\"",
            self.dir.display(),
            capabilities.collect::<String>()
        );

        let mut command = self.node.command("unshare");
        command.args(["--mount", "--pid", "--kill-child", "--mount-proc"]);
        command.args(["sh", "-ec", &script, "sh"]);
        command.args(list(&container["command"]).iter().map(text));
        command.env_clear().envs(self.variables());
        self.container = Some(Process::start(command, &self.dir.join("log")));
    }

    /// Sends SIGTERM to the container's first process, and waits.
    pub fn stop(&mut self) {
        let container = self.container.as_ref().expect("a running container");
        let first = self.node.run(&format!("pgrep --parent {}", container.id()));
        let first = Pid::from_raw(first.trim().parse().expect("one process id"));
        kill(first, Signal::SIGTERM).expect("a signal");
        self.wait_for_end();
    }

    #[track_caller]
    pub fn wait_for_end(&mut self) {
        let mut container = self.container.take().expect("a running container");
        wait_for("the container ends", || container.exit_status());
    }

    /// SIGKILL.
    pub fn cut_power(&mut self) {
        drop(self.container.take().expect("a running container"));
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.join("log")).unwrap_or_default()
    }

    /// The command lines of every `tailscale` and `tailscaled` that the pod has run, however briefly.
    pub fn commands(&self) -> String {
        fs::read_to_string(self.dir.join("commands")).unwrap_or_default()
    }

    fn note_arguments_of(&self, programs: &[&str]) {
        let bin = self.dir.join("bin");
        fs::create_dir(&bin).expect("a folder");
        for program in programs {
            let script = format!(
                "#!/bin/sh\necho {program} \"$@\" >>'{}/commands'\nPATH=${{PATH#*:}} exec {program} \"$@\"\n",
                self.dir.display()
            );
            write_program(&bin.join(program), &script);
        }
    }

    fn variables(&self) -> BTreeMap<String, String> {
        let path = env::var("PATH").unwrap_or_default();
        let path = format!("{}/bin:{path}:/usr/sbin:/sbin", self.dir.display());
        let mut variables = BTreeMap::from([
            ("PATH".to_owned(), path),
            ("KUBERNETES_SERVICE_HOST".to_owned(), NODE.v4.to_string()),
            ("KUBERNETES_SERVICE_PORT_HTTPS".to_owned(), "6443".into()),
        ]);
        for variable in list(&self.template["spec"]["containers"][0]["env"]) {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                Some(field) => self.field(field),
                None => text(&variable["value"]).replace("$(NODE_NAME)", NODE_NAME),
            };
            variables.insert(text(&variable["name"]).to_owned(), value);
        }
        assert_eq!(variables["TS_NO_LOGS_NO_SUPPORT"], "true");
        variables
    }

    fn field(&self, path: &str) -> String {
        match path.split('\'').collect::<Vec<_>>()[..] {
            ["spec.nodeName"] => NODE_NAME.to_owned(),
            ["metadata.annotations[", name, "]"] => {
                text(&self.template["metadata"]["annotations"][name]).to_owned()
            }
            _ => panic!("the lab does not know the field {path}"),
        }
    }

    fn files_of(&self, volume: &Value, cluster: &Cluster) -> Vec<(String, Vec<u8>)> {
        let kubectl = |line: String| cluster.kubectl(&format!("-n {} {line}", self.namespace));
        let mut files = Vec::new();
        if let Some(name) = volume["secret"]["secretName"].as_str() {
            let secret = kubectl(format!("get secret {name} --ignore-not-found -o json"));
            let secret: Value = serde_json::from_str(&secret).unwrap_or_default();
            for (key, value) in secret["data"].as_object().into_iter().flatten() {
                let value = BASE64_STANDARD.decode(text(value)).expect("base64");
                files.push((key.clone(), value));
            }
        }
        if let Some(name) = volume["configMap"]["name"].as_str() {
            let map: Value = kubectl(format!("get configmap {name} -o json"))
                .parse()
                .expect("JSON");
            for (key, value) in map["data"].as_object().into_iter().flatten() {
                files.push((key.clone(), text(value).into()));
            }
        }
        for source in list(&volume["projected"]["sources"]) {
            let mut add = |path: &Value, content| files.push((text(path).to_owned(), content));
            if let Some(token) = source.get("serviceAccountToken") {
                let account = text(&self.template["spec"]["serviceAccountName"]);
                let made = kubectl(format!("create token {account}"));
                add(&token["path"], made.trim().into());
            }
            for item in list(&source["configMap"]["items"]) {
                let authority = fs::read(cluster.certificate()).expect("the certificate");
                add(&item["path"], authority);
            }
            for item in list(&source["downwardAPI"]["items"]) {
                let field = self.field(text(&item["fieldRef"]["fieldPath"]));
                add(&item["path"], field.into());
            }
        }
        files
    }
}

impl Drop for TailscalePod {
    fn drop(&mut self) {
        show_on_panic("the tailscale pod", &self.log());
    }
}

fn write_program(path: &Path, script: &str) {
    fs::write(path, script).expect("a script");
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).expect("a mode");
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
