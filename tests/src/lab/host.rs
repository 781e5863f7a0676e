//! One host: a network namespace and a mount namespace, held by descriptors.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::process::CommandExt},
    panic,
    path::{Path, PathBuf},
    process::{self, Command},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    thread,
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
    sys::{prctl, signal::Signal},
    unistd::{Pid, getppid},
};

use super::{
    Dual, Process,
    addresses::{DualNet, RESOLVER},
    run, run_line, wait_until,
};
use crate::needs;

const RESOLV_CONF: &str = "/etc/resolv.conf";

/// A new namespace inherits IPv4 settings from the machine, so those that matter are stated.
const SYSCTLS: &[(&str, &str)] = &[
    ("ipv4/ip_forward", "0"),
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv4/icmp_ratemask", "0"),
    ("ipv4/ping_group_range", "0 0"),
    ("ipv6/conf/all/accept_dad", "0"),
    ("ipv6/conf/default/accept_dad", "0"),
    ("ipv6/conf/default/router_solicitations", "0"),
    ("ipv6/icmp/ratemask", "\n"),
];

/// The mounts that a lab's hosts share: an empty `/run`, and a bpffs.
pub(super) struct Mounts {
    namespace: File,
    dir: PathBuf,
    pub bpffs: PathBuf,
}

impl Mounts {
    pub fn new(dir: &Path) -> Self {
        let bpffs = dir.join("bpffs");
        fs::create_dir(&bpffs).expect("a mount point");
        let resolv_conf = fs::canonicalize(RESOLV_CONF).expect(RESOLV_CONF);
        let namespace = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNS).expect("the lab needs root");
            let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
            mount(None::<&str>, "/", None::<&str>, private, None::<&str>).expect("private mounts");
            mount_new("tmpfs", "/run");
            mount_new("bpf", &bpffs);
            // With systemd-resolved, resolv.conf is a link into the /run that is now hidden.
            if resolv_conf.starts_with("/run") {
                fs::create_dir_all(resolv_conf.with_file_name("")).expect("a folder in /run");
                File::create(&resolv_conf).expect("a file in /run");
            }
            own_namespace("mnt")
        });
        Self {
            namespace,
            dir: dir.to_owned(),
            bpffs,
        }
    }
}

/// Clones are the same host, which lives until the last clone, socket and process in it is gone.
#[derive(Clone)]
pub struct Host(Arc<Namespaces>);

struct Namespaces {
    name: String,
    net: File,
    mounts: File,
    dir: PathBuf,
}

impl Host {
    pub(super) fn new(name: &str, shared: &Mounts) -> Self {
        let dir = shared.dir.join("hosts").join(name);
        fs::create_dir_all(&dir).expect("the host's folder");
        let resolv_conf = dir.join("resolv.conf");
        fs::write(&resolv_conf, format!("nameserver {}\n", RESOLVER.v4)).expect("resolv.conf");
        let (net, mounts) = on_own_thread(|| {
            join_mounts(&shared.namespace).expect("the lab's mounts");
            unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect("new namespaces");
            mount_new("sysfs", "/sys");
            let (bind, none) = (MsFlags::MS_BIND, None::<&str>);
            mount(Some(&resolv_conf), RESOLV_CONF, none, bind, none).expect("own resolv.conf");
            (own_namespace("net"), own_namespace("mnt"))
        });
        let host = Self(Arc::new(Namespaces {
            name: name.to_owned(),
            net,
            mounts,
            dir,
        }));
        for (key, value) in SYSCTLS {
            host.sysctl(key, value);
        }
        host.ip("link set lo up");
        host
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The network namespace, for `ip … netns` and `nsenter`.
    pub fn netns_path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.net.as_raw_fd())
    }

    /// Runs `job` on a thread inside the host. A socket made there stays in the host.
    pub fn enter<T: Send>(&self, job: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            self.0.join().expect("entering a host");
            job()
        })
    }

    /// A command that runs inside the host, from `/`, and dies with the thread that spawns it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        needs::require(&program);
        let mut command = Command::new(program);
        let path = env::var("PATH").unwrap_or_default();
        command.env("PATH", format!("{path}:/usr/sbin:/sbin"));
        let (namespaces, parent) = (Arc::clone(&self.0), Pid::this());
        let join = move || {
            namespaces.join()?;
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != parent {
                return Err(io::ErrorKind::Interrupted.into());
            }
            Ok(())
        };
        // SAFETY: `join` only makes system calls. It takes no lock and allocates nothing.
        unsafe { command.pre_exec(join) };
        command
    }

    /// Runs a command line, split at white space, and returns its output. It must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        run_line(line, |program| self.command(program))
    }

    /// Starts a [`Host::command`] in the background, logging to the host's folder.
    #[track_caller]
    pub fn spawn(&self, log_name: &str, command: Command) -> Process {
        Process::start(command, &self.0.dir.join(format!("{log_name}.log")))
    }

    /// Runs `ip` commands, one to a line.
    #[track_caller]
    pub fn ip(&self, lines: &str) {
        run(self.command("ip").args(["-batch", "-"]), lines);
    }

    #[track_caller]
    pub fn nft(&self, script: &str) {
        run(self.command("nft").args(["-f", "-"]), script);
    }

    /// Sets `key`, a path below `/proc/sys/net`.
    pub fn sysctl(&self, key: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/net/{key}"), value))
            .unwrap_or_else(|error| panic!("setting {key}: {error}"));
    }

    /// A file as the host sees it, trimmed.
    pub fn read(&self, path: &str) -> String {
        let text = self.enter(|| fs::read_to_string(path));
        let text = text.unwrap_or_else(|error| panic!("reading {path}: {error}"));
        text.trim().to_owned()
    }

    pub fn set_resolv_conf(&self, text: &str) {
        fs::write(self.0.dir.join("resolv.conf"), text).expect("resolv.conf");
    }

    pub fn forward(&self) {
        self.sysctl("ipv4/ip_forward", "1");
        self.sysctl("ipv6/conf/all/forwarding", "1");
    }

    /// Joins this host to `peer` with a veth pair, left down.
    pub fn wire(&self, device: &str, peer: &Host, peer_device: &str) {
        // The kernel takes up to a second to notice carrier on a veth whose ends share an index.
        static NEXT_INDEX: AtomicU32 = AtomicU32::new(100);
        let index = NEXT_INDEX.fetch_add(2, Ordering::Relaxed);
        self.ip(&format!(
            "link add name {device} index {index} type veth \
             peer name {peer_device} index {} netns {}",
            index + 1,
            peer.netns_path()
        ));
    }

    /// Wires `host`'s `eth0` to `device` and gives it `address`. This host, the first of that
    /// subnet, becomes its gateway.
    #[track_caller]
    pub fn become_gateway(&self, device: &str, host: &Host, address: Dual) {
        let gateway = address.sibling(1);
        self.forward();
        self.wire(device, host, "eth0");
        self.bring_up(device, gateway);
        host.bring_up("eth0", address);
        host.route_by_default(gateway);
        self.wait_for_link(device);
        host.wait_for_link("eth0");
    }

    /// Gives `device` an address in a /24 and in a /64, and sets it up.
    pub fn bring_up(&self, device: &str, Dual { v4, v6 }: Dual) {
        self.ip(&format!(
            "address add {v4}/24 dev {device}
             address add {v6}/64 dev {device} nodad
             link set dev {device} up"
        ));
    }

    /// Waits until `device` carries both families. Its link-local address is the last to come.
    #[track_caller]
    pub fn wait_for_link(&self, device: &str) {
        wait_until(&format!("{device} is up in {}", self.name()), || {
            self.run(&format!("ip link show dev {device}"));
            let usable = format!("ip -6 address show dev {device} scope link -tentative");
            self.run(&usable).contains("fe80")
        });
    }

    pub fn route_by_default(&self, Dual { v4, v6 }: Dual) {
        self.ip(&format!(
            "route add 0.0.0.0/0 via {v4}\nroute add ::/0 via {v6}"
        ));
    }

    /// Makes every address in `net` the host's own.
    pub fn answer_for(&self, DualNet { v4, v6 }: DualNet) {
        self.sysctl("ipv6/ip_nonlocal_bind", "1");
        self.ip(&format!(
            "route add local {v4} dev lo\nroute add local {v6} dev lo"
        ));
    }

    /// By TCP.
    pub fn is_listening(&self, port: u16) -> bool {
        !self.run(&format!("ss -Hltn sport = {port}")).is_empty()
    }

    pub fn index_of(&self, device: &str) -> u32 {
        let index = self.read(&format!("/sys/class/net/{device}/ifindex"));
        index.parse().expect("an index")
    }

    /// Makes `device` compute checksums and segment in software, and trust no received checksum.
    pub fn disable_offloads(&self, device: &str) {
        self.run(&format!(
            "ethtool -K {device} rx off tx off sg off tso off gso off gro off"
        ));
    }
}

impl Namespaces {
    fn join(&self) -> nix::Result<()> {
        setns(&self.net, CloneFlags::CLONE_NEWNET)?;
        join_mounts(&self.mounts)
    }
}

fn join_mounts(namespace: &File) -> nix::Result<()> {
    // A thread may change its mounts only once it shares no root with other threads.
    unshare(CloneFlags::CLONE_FS)?;
    setns(namespace, CloneFlags::CLONE_NEWNS)
}

fn own_namespace(kind: &str) -> File {
    File::open(format!("/proc/thread-self/ns/{kind}")).expect("this thread's namespace")
}

pub(crate) fn mount_new(kind: &str, at: impl AsRef<Path>) {
    let at = at.as_ref();
    mount(Some(kind), at, Some(kind), MsFlags::empty(), None::<&str>)
        .unwrap_or_else(|error| panic!("mounting {kind} at {}: {error}", at.display()));
}

fn on_own_thread<T: Send>(job: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(job).join()).unwrap_or_else(|why| panic::resume_unwind(why))
}
