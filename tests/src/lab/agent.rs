//! The product, driven from outside as an operator drives it.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
    process::Command,
    thread,
};

use byway_ebpf::settings::duty;
use serde::de::DeserializeOwned;

use super::bpf::PinnedMap;
use super::{Exit, Host, Lab, Pod, Process, report, run, show_tail, wait_for, wait_until};

const LOG_LINES_SHOWN: usize = 80;

/// `BYWAY_BIN`, or else the workspace's debug build.
pub fn binary() -> PathBuf {
    let built = || Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("target/debug/byway");
    let binary = env::var_os("BYWAY_BIN").map_or_else(built, PathBuf::from);
    assert!(
        binary.is_file(),
        "{} is missing: run the tests with `cargo xtask test`, or set BYWAY_BIN",
        binary.display()
    );
    // Commands in a host start in `/`.
    path::absolute(binary).expect("the working directory")
}

/// byway on the lab's node. Dropped in a panic, it prints the agent's log and state.
pub struct Byway {
    /// [`binary`], unless a test puts another in its place.
    pub binary: PathBuf,
    pub config_file: PathBuf,
    pub state_dir: PathBuf,
    pub pin_dir: PathBuf,
    pub data_dir: PathBuf,
    /// Added to `byway agent` at its next start.
    pub flags: Vec<String>,
    /// A program and its arguments, such as `env` or `setpriv`, to run every command through.
    pub launcher: Vec<String>,
    log_file: PathBuf,
    node: Host,
    agent: Option<Process>,
}

impl Byway {
    pub(super) fn new(lab: &Lab, flags: &[&str]) -> Self {
        let config_dir = lab.dir().join("config");
        fs::create_dir_all(&config_dir).expect("a folder for the configuration");
        let mut flags: Vec<String> = flags.iter().map(|flag| (*flag).to_owned()).collect();
        if !flags.iter().any(|flag| flag == "--resolver") {
            flags.extend(["--resolver".to_owned(), lab.dns.address.to_string()]);
        }
        Self {
            binary: binary(),
            config_file: config_dir.join("routes.yaml"),
            state_dir: lab.dir().join("state"),
            pin_dir: lab.bpffs().join("byway"),
            data_dir: lab.dir().join("data"),
            flags,
            launcher: Vec::new(),
            log_file: lab.dir().join("agent.log"),
            node: lab.node.clone(),
            agent: None,
        }
    }

    /// On a further node, with folders of its own.
    pub fn on(node: &Host, lab: &Lab, flags: &[&str]) -> Self {
        let mut byway = Self::new(lab, flags);
        let own = |what: &str| format!("{}-{what}", node.name());
        byway.state_dir.set_file_name(own("state"));
        byway.pin_dir.set_file_name(own("pins"));
        byway.data_dir.set_file_name(own("data"));
        byway.log_file.set_file_name(own("agent.log"));
        byway.node = node.clone();
        byway
    }

    /// `byway SUBCOMMAND` on the node, with the lab's folders.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut words = self
            .launcher
            .iter()
            .map(PathBuf::from)
            .chain([self.binary.clone()]);
        let mut command = self.node.command(words.next().expect("a program"));
        command.args(words);
        command.arg(subcommand).env("NO_COLOR", "1");
        command.arg("--state-dir").arg(&self.state_dir);
        command.arg("--pin-dir").arg(&self.pin_dir);
        // An earlier release has no such flag.
        if self.binary == binary() {
            command.arg("--data-dir").arg(&self.data_dir);
        }

        command
    }

    /// An agent that the caller owns. It reads the file, unless the flags say `--kube`.
    pub fn spawn_agent(&self) -> Process {
        let mut command = self.command("agent");
        if !self.flags.iter().any(|flag| flag == "--kube") {
            command.arg("--config").arg(&self.config_file);
        }
        command.args(&self.flags);
        Process::start(command, &self.log_file)
    }

    /// Starts the agent and waits until it is ready.
    #[track_caller]
    pub fn start(&mut self) {
        self.adopt(self.spawn_agent());
    }

    /// Takes `agent` as the one to stop and kill, and waits until it is ready.
    #[track_caller]
    pub fn adopt(&mut self, mut agent: Process) {
        wait_until("the agent is ready", || {
            assert_eq!(agent.exit_status(), None, "the agent ended");
            self.is_ready()
        });
        self.agent = Some(agent);
    }

    #[track_caller]
    pub fn process(&mut self) -> &mut Process {
        self.agent.as_mut().expect("a running agent")
    }

    /// `pin` is relative to the pin directory.
    pub fn kernel_map(&self, pin: &str) -> PinnedMap {
        PinnedMap::open(&self.node, &self.pin_dir.join(pin))
    }

    /// Whether the latest agent has told its programs that they know of every flow.
    pub fn was_sole_owner(&self) -> bool {
        let key = duty::SOLE_OWNER.to_ne_bytes();
        self.kernel_map("tables/HEARTBEAT").get(&key) != [0; 8]
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        let mut agent = self.agent.take().expect("a running agent");
        assert_eq!(agent.exit_status(), None, "the agent had ended already");
    }

    /// SIGTERM, which must end the agent cleanly.
    #[track_caller]
    pub fn stop(&mut self) {
        let status = self.agent.take().expect("a running agent").terminate();
        assert!(status.success(), "the agent ended with {status}");
    }

    /// Starts an agent beside the running one, and gives that one once it has handed over. The flags must have a higher `--generation`.
    #[track_caller]
    pub fn roll_out(&mut self) -> Process {
        let old = self.agent.take().expect("a running agent");
        let starts = |byway: &Self| byway.log().matches("handing over").count();
        let (before, new) = (starts(self), self.spawn_agent());
        wait_until("the old agent hands over", || starts(self) > before);
        self.adopt(new);
        old
    }

    /// Kills the agent, and takes from it what a reboot would.
    pub fn lose_memory(&mut self) {
        self.kill();
        let (pins, state) = (self.pin_dir.display(), self.state_dir.display());
        self.node.run(&format!("rm -r {pins} {state}"));
    }

    #[track_caller]
    pub fn cleanup(&self) {
        run(&mut self.command("cleanup"), "");
    }

    /// Replaces the file in one step.
    pub fn write_config(&self, text: &str) {
        let draft = self.log_file.with_file_name("draft");
        fs::write(&draft, text).expect("writing the configuration");
        fs::rename(&draft, &self.config_file).expect("saving the configuration");
    }

    /// Saves a changed configuration, and waits until it is in the kernel.
    #[track_caller]
    pub fn apply(&self, text: &str) {
        let before = self.status().revision;
        self.write_config(text);
        wait_until("the edit is in the kernel", || {
            self.status().revision > before
        });
    }

    /// Waits until the pod's new flows take the fast path.
    #[track_caller]
    pub fn wait_for_pod(&self, pod: &Pod) {
        let index = self.node.index_of(&pod.interface);
        let addresses = pod.address.both();
        wait_until(&format!("{} is attached", pod.name()), || {
            let mut hooked = self.status().interfaces;
            // The pod may have a second interface, whose name starts with that of its first.
            hooked.retain(|it| it.role == "pod" && it.name.starts_with(&pod.interface));
            let is_known = |own| hooked.iter().any(|it| it.addresses.contains(own));
            hooked.iter().any(|it| it.index == index) && addresses.iter().all(is_known)
        });
    }

    /// Waits until the kernel's maps have the exit as it is now.
    #[track_caller]
    pub fn wait_for_exit(&self, exit: &Exit) -> report::Exit {
        let index = self.node.index_of(&exit.interface);
        let addresses = exit.address.both();
        wait_for(&format!("{} is in use", exit.interface), || {
            self.exits().into_iter().find(|found| {
                (found.up, found.index, found.mtu) == (true, Some(index), Some(exit.mtu.into()))
                    && addresses.iter().all(|own| found.addresses.contains(own))
            })
        })
    }

    #[track_caller]
    pub fn wait_for_code(&self, code: &str) -> report::Problem {
        self.wait_for_code_with(code, "")
    }

    /// For where the words are the point, or tell two problems of one code apart.
    #[track_caller]
    pub fn wait_for_code_with(&self, code: &str, words: &str) -> report::Problem {
        wait_for(&format!("status has {code} {words}"), || {
            let mut problems = self.status().problems.into_iter();
            problems.find(|it| it.code == code && it.message.contains(words))
        })
    }

    #[track_caller]
    pub fn has_code(&self, code: &str) -> bool {
        self.status().has_code(code)
    }

    /// Whether this has started or adopted an agent, and not yet ended it.
    pub fn is_started(&self) -> bool {
        self.agent.is_some()
    }

    pub fn is_ready(&self) -> bool {
        let output = self.command("status").output();
        output.expect("running byway status").status.success()
    }

    #[track_caller]
    pub fn status(&self) -> report::Status {
        self.json("status")
    }

    #[track_caller]
    pub fn routes(&self) -> Vec<report::Route> {
        self.json("routes")
    }

    #[track_caller]
    pub fn exits(&self) -> Vec<report::Exit> {
        self.json("exits")
    }

    #[track_caller]
    pub fn flows(&self) -> Vec<report::Flow> {
        self.json("flows")
    }

    #[track_caller]
    pub fn names(&self) -> Vec<report::Name> {
        self.json("names")
    }

    #[track_caller]
    pub fn drops(&self, reason: &str) -> u64 {
        self.status().drops.get(reason).copied().unwrap_or(0)
    }

    /// What every agent in this lab has printed.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log_file).unwrap_or_default()
    }

    #[track_caller]
    fn json<T: DeserializeOwned>(&self, subcommand: &str) -> T {
        let output = self.command(subcommand).args(["-o", "json"]).output();
        let output = output.expect("running byway");
        match serde_json::from_slice(&output.stdout) {
            Ok(report) => report,
            Err(error) => panic!("byway {subcommand}: {error}\n{output:?}"),
        }
    }
}

impl Drop for Byway {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        let log = self.log();
        show_tail("the agent's log", &log, LOG_LINES_SHOWN);
        if log.is_empty() && self.agent.is_none() {
            return;
        }
        // `status` includes the drop counters.
        for subcommand in ["status", "routes", "exits", "names", "flows"] {
            if let Ok(output) = self.command(subcommand).output() {
                let text = [output.stdout, output.stderr].concat();
                let text = String::from_utf8_lossy(&text);
                let head: Vec<_> = text.lines().take(LOG_LINES_SHOWN).collect();
                eprintln!("── byway {subcommand}\n{}", head.join("\n"));
            }
        }
    }
}
