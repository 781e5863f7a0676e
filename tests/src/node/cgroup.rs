//! A cgroup for one node, below the caller's own.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

/// Waits for its input to close, which also happens when this process is killed.
const JANITOR: &str = r#"
    read -r _
    echo 1 >"$0/cgroup.kill"
    for _ in $(seq 300); do find "$0" -depth -type d -delete && break; sleep 0.1; done
"#;

/// It is in the version 2 hierarchy and has no controllers. So it is the same on a version 2 machine
/// as on a hybrid one, needs no delegation, and the caller's limits still apply.
pub(super) struct Cgroup {
    leaf: PathBuf,
    janitor: Child,
}

impl Cgroup {
    pub fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let hierarchy = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
            .into_iter()
            .find(|folder| Path::new(folder).join("cgroup.controllers").exists())
            .expect("a node needs the cgroup version 2 hierarchy");
        let memberships = fs::read_to_string("/proc/self/cgroup").expect("this process's cgroups");
        let own = memberships.lines().find_map(|it| it.strip_prefix("0::/"));
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let top = Path::new(hierarchy)
            .join(own.expect("a version 2 cgroup"))
            .join(format!("byway-node-{}-{number}", process::id()));
        fs::create_dir(&top).unwrap_or_else(|error| panic!("making {}: {error}", top.display()));
        let janitor = Command::new("sh")
            .args(["-c", JANITOR])
            .arg(&top)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .expect("starting sh");
        // The top may inherit controllers, and hands none on.
        let leaf = top.join("node");
        fs::create_dir(&leaf).expect("a cgroup");
        Self { leaf, janitor }
    }

    pub fn admit(&self, command: &mut Command) {
        let members = File::create(self.leaf.join("cgroup.procs")).expect("the cgroup's members");
        // SAFETY: the closure makes one system call. It takes no lock and allocates nothing.
        unsafe { command.pre_exec(move || (&members).write_all(b"0")) };
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // This closes the janitor's input first.
        let _ = self.janitor.wait();
    }
}
