//! A tailscaled as a host's own service manager runs it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{Tailnet, address_on, show_on_panic};
use crate::lab::{Host, Lab, Process, wait_until};

pub struct Tailscaled {
    host: Host,
    socket: String,
    dir: PathBuf,
    process: Option<Process>,
}

impl Tailscaled {
    /// Not logged in yet. `socket` is in the lab's own `/run`, which all its hosts share.
    pub fn start(lab: &Lab, host: &Host, socket: &str) -> Self {
        let dir = lab.dir().join(format!("tailscaled-{}", host.name()));
        fs::create_dir_all(&dir).expect("a folder for tailscaled");
        let mut daemon = Self {
            host: host.clone(),
            socket: socket.to_owned(),
            dir,
            process: None,
        };
        daemon.resume();
        daemon
    }

    /// Starts it on the state that it left.
    pub fn resume(&mut self) {
        let mut command = self.host.command("tailscaled");
        command.args(["--no-logs-no-support", "--socket", &self.socket]);
        command.arg("--statedir").arg(&self.dir);
        command.env("TS_LOGS_DIR", &self.dir).env("NO_PROXY", "*");
        let mut process = self.host.spawn("tailscaled", command);
        wait_until("tailscaled listens", || {
            assert_eq!(process.exit_status(), None, "{}", process.log());
            self.host.enter(|| Path::new(&self.socket).exists())
        });
        self.process = Some(process);
    }

    pub fn stop(&mut self) {
        let process = self.process.take().expect("a running tailscaled");
        process.terminate();
    }

    /// Logs in, named as its host. It never takes over DNS, since it would write into the machine's `/etc`.
    #[track_caller]
    pub fn up(&self, flags: &str) {
        self.cli(&format!(
            "up --reset --timeout=120s --accept-dns=false --hostname={} --login-server={} {flags}",
            self.host.name(),
            Tailnet::login_server()
        ));
        wait_until("the device has its addresses", || {
            address_on(&self.host).is_some()
        });
    }

    /// Runs `tailscale` with `arguments`, split at white space. It must succeed.
    #[track_caller]
    pub fn cli(&self, arguments: &str) -> String {
        let line = format!("tailscale --socket={} {arguments}", self.socket);
        self.host.run(&line)
    }
}

impl Drop for Tailscaled {
    fn drop(&mut self) {
        if let Some(process) = &self.process {
            let title = format!("tailscaled on {}", self.host.name());
            show_on_panic(&title, &process.log());
        }
    }
}
