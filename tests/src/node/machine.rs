//! The lab's node as kubelet must see it: with its own processes, mounts, host name and cgroups.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::Signal;

use super::cgroup::Cgroup;
use crate::kube::NODE_NAME;
use crate::lab::{Host, Process, mount_new, run_line, wait_for, wait_until};

/// kubelet sets these unless they have these values already, and they are the whole machine's.
const KUBELET_SYSCTLS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];
const NONE: Option<&str> = None;
/// The next machine with the same folder finds these as they were left.
const DISK: [&str; 2] = ["/var/lib", "/opt"];

/// Dropping it ends its first process, and with that all the others.
pub struct Machine {
    host: Host,
    init_id: u32,
    init: Process,
    cgroup: Cgroup,
}

impl Machine {
    pub(super) fn start(host: &Host, dir: &Path) -> Self {
        for folder in DISK
            .map(|it| on_disk(dir, it))
            .iter()
            .filter(|it| !it.exists())
        {
            fs::create_dir_all(folder).expect("a mount point");
            host.enter(|| mount_new("tmpfs", folder));
        }
        let cgroup = Cgroup::new();
        let mut command = host.command("unshare");
        command.args(["--mount", "--pid", "--uts", "--ipc", "--cgroup"]);
        // A shell that waits also reaps the orphans that it inherits.
        command.args(["--kill-child", "--mount-proc", "sh", "-c"]);
        command.arg("echo started; sleep infinity & wait");
        cgroup.admit(&mut command);
        let mut init = host.spawn("init", command);
        let init_id = wait_for("the node's first process starts", || {
            assert_eq!(init.exit_status(), None, "unshare: {}", init.log());
            let child = || host.run(&format!("pgrep --parent {}", init.id()));
            init.log().contains("started").then(child)
        });
        let machine = Self {
            host: host.clone(),
            init_id: init_id.trim().parse().expect("one process id"),
            init,
            cgroup,
        };
        machine.enter(|| {
            shield_global_settings(dir);
            mount_own_folders(dir);
        });
        machine.run(&format!("busybox hostname {NODE_NAME}"));
        machine
    }

    /// A command on the node, free of the caller's environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.host.command("nsenter");
        let path = env::var("PATH").unwrap_or_default();
        command
            .env_clear()
            .env("PATH", format!("{path}:/usr/sbin:/sbin"));
        command.args(["--mount", "--pid", "--uts", "--ipc", "--cgroup", "--target"]);
        command.arg(self.init_id.to_string()).arg(program);
        self.cgroup.admit(&mut command);
        command
    }

    /// Runs a command line, split at white space, and returns its output. It must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        run_line(line, |program| self.command(program))
    }

    /// Where this process finds one of the node's files.
    pub fn path(&self, on_node: &str) -> PathBuf {
        format!("/proc/{}/root{on_node}", self.init_id).into()
    }

    /// The `/proc` folder of a process that has `entry` in `file`, such as `environ` or `cmdline`.
    pub fn process_with(&self, file: &str, entry: &str) -> Option<PathBuf> {
        let processes = fs::read_dir(self.path("/proc")).expect("the node's processes");
        processes.flatten().map(|it| it.path()).find(|process| {
            let entries = fs::read(process.join(file)).unwrap_or_default();
            let mut entries = entries.split(|byte| *byte == 0);
            entries.any(|found| found == entry.as_bytes())
        })
    }

    /// Ends every process on it.
    pub(super) fn cut_power(&mut self) {
        self.init.signal(Signal::SIGKILL);
        let status = PathBuf::from(format!("/proc/{}/status", self.init_id));
        // The first process of a namespace is the last to end.
        wait_until("the node is off", || {
            self.init.exit_status().is_some()
                && fs::read_to_string(&status).map_or(true, |it| it.contains("(zombie)"))
        });
    }

    pub fn mount_bpffs(&self) {
        self.enter(|| mount_new("bpf", "/sys/fs/bpf"));
    }

    fn enter(&self, job: impl FnOnce() + Send) {
        let namespaces = ["cgroup", "mnt"]
            .map(|kind| File::open(format!("/proc/{}/ns/{kind}", self.init_id)).expect(kind));
        self.host.enter(|| {
            for namespace in namespaces {
                setns(namespace, CloneFlags::empty()).expect("the node's namespace");
            }
            job();
        });
    }
}

fn on_disk(dir: &Path, folder: &str) -> PathBuf {
    dir.join(format!("disk{folder}"))
}

fn shield_global_settings(dir: &Path) {
    for folder in ["/proc/sys/kernel", "/proc/sys/vm", "/proc/sys/fs"] {
        bind(Path::new(folder), folder);
        make_read_only(folder);
    }
    make_read_only("/sys");
    for (name, value) in KUBELET_SYSCTLS {
        let stand_in = dir.join(name.replace('/', "."));
        fs::write(&stand_in, value).expect("a file in the node's folder");
        bind(&stand_in, &format!("/proc/sys/{name}"));
    }
}

fn mount_own_folders(dir: &Path) {
    // In the node's cgroup namespace, the root of this mount is the node's own cgroup.
    mount_new("cgroup2", "/sys/fs/cgroup");
    for folder in DISK {
        bind(&on_disk(dir, folder), folder);
    }
    mount_new("tmpfs", "/var/log");
    // Shared among the node's containers only: `unshare` has cut the ties to the machine's mounts.
    let shared = MsFlags::MS_REC | MsFlags::MS_SHARED;
    mount(NONE, "/", NONE, shared, NONE).expect("shared mounts");
}

fn bind(from: &Path, to: &str) {
    mount(Some(from), to, NONE, MsFlags::MS_BIND, NONE).expect(to);
}

fn make_read_only(at: &str) {
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    mount(NONE, at, NONE, flags, NONE).expect(at);
}
