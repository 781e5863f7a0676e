//! A git repository behind a real sshd, and a pod with a key for it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use nix::mount::{MsFlags, mount};

use crate::lab::addresses::PRIVATE;
use crate::lab::{Dual, Exit, Host, Lab, Process, run, wait_until};

pub const NAME: &str = "git.example.com";
pub const URL: &str = "git@git.example.com:team/repo.git";
/// What the repository's one file, `README`, holds.
pub const README: &str = "Cloned through the tunnel.\n";

/// In the `/run` that only the lab's hosts see.
const SERVER_HOME: &str = "/run/git-server";
const CLIENT_HOME: &str = "/run/git-client";
const GIT_USER: u32 = 2000;

pub struct GitServer {
    sshd: Process,
}

impl GitServer {
    /// Serves [`URL`] behind `exit`, and enters [`NAME`] in the lab's DNS.
    pub fn start(lab: &Lab, exit: &Exit) -> Self {
        Self::start_on(lab, &exit.servers, PRIVATE)
    }

    /// The same, at one of the addresses of `host`.
    pub fn start_on(lab: &Lab, host: &Host, address: Dual) -> Self {
        replace_users(
            host,
            &format!(
                "root:*:0:0::/:/bin/sh\n\
                 sshd:*:65534:65534::/run/sshd:/usr/sbin/nologin\n\
                 git:*:{GIT_USER}:{GIT_USER}::{SERVER_HOME}:/usr/bin/git-shell\n"
            ),
        );
        shell(
            host,
            SERVER_HOME,
            &format!(
                "mkdir -p /run/sshd
                 ssh-keygen -q -t ed25519 -N '' -f /run/sshd-host-key
                 git init -q -b main work
                 printf '{README}' >work/README
                 git -C work add README
                 git -C work -c user.name=Team -c user.email=team@example.com commit -qm Start
                 git clone -q --bare work team/repo.git
                 chown -R {GIT_USER}:{GIT_USER} ."
            ),
        );

        // sshd insists on being run by its absolute path.
        let mut command = contained(host, "sh");
        command.args(["-c", r#"exec "$(command -v sshd)" "$@""#, "sshd"]);
        command.args(["-D", "-e", "-f", "/dev/null", "-h", "/run/sshd-host-key"]);
        command.args(["-o", "PidFile=none", "-o", "PasswordAuthentication=no"]);
        command.args(["-o", &format!("ListenAddress={}", address.v4)]);
        command.args(["-o", &format!("ListenAddress={}", address.v6)]);
        let mut sshd = host.spawn("sshd", command);
        wait_until("sshd listens", || {
            assert_eq!(sshd.exit_status(), None, "sshd: {}", sshd.log());
            sshd.log().matches("Server listening").count() == 2
        });
        lab.dns.set(NAME, &address.both());
        Self { sshd }
    }

    /// Gives `pod` what any git client has: a key that the server accepts, and the server's own.
    pub fn admit(&self, pod: &Host) -> GitClient {
        let home = format!("{CLIENT_HOME}/{}", pod.name());
        // ssh takes the home folder from the list of users, not from the environment.
        replace_users(pod, &format!("root:*:0:0::{home}:/bin/sh\n"));
        shell(
            pod,
            &home,
            &format!(
                "mkdir -p .ssh {SERVER_HOME}/.ssh
                 ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519
                 cat .ssh/id_ed25519.pub >>{SERVER_HOME}/.ssh/authorized_keys
                 echo {NAME} $(cat /run/sshd-host-key.pub) >.ssh/known_hosts"
            ),
        );
        GitClient {
            pod: pod.clone(),
            home: home.into(),
        }
    }

    /// sshd's log, which names the address that each login came from.
    pub fn log(&self) -> String {
        self.sshd.log()
    }
}

pub struct GitClient {
    pod: Host,
    home: PathBuf,
}

impl GitClient {
    /// Holds `.ssh`.
    pub fn home(&self) -> &Path {
        &self.home
    }

    /// Runs `git clone URL` afresh. Gives the clone's `README`, or what git complained of.
    pub fn clone_repository(&self) -> Result<String, String> {
        let clone = self.home.join("repo");
        let _ = self.pod.enter(|| fs::remove_dir_all(&clone));
        let mut git = contained(&self.pod, "env");
        git.args(clean_environment(&self.home)).args([
            "timeout",
            "--foreground",
            "120",
            "git",
            "clone",
            URL,
        ]);
        let Output { status, stderr, .. } = git.output().expect("running git");
        if !status.success() {
            return Err(String::from_utf8_lossy(&stderr).replace('\r', ""));
        }
        let readme = self.pod.enter(|| fs::read_to_string(clone.join("README")));
        Ok(readme.expect("the clone's README"))
    }
}

/// A command whose descendants all die with it, since it heads a process namespace.
fn contained(host: &Host, program: &str) -> Command {
    let mut command = host.command("unshare");
    command.args(["--pid", "--kill-child", program]);
    command
}

/// Arguments for `env` that start a program in `home`, free of the caller's git and ssh settings.
fn clean_environment(home: &Path) -> [String; 5] {
    [
        "--ignore-environment".to_owned(),
        format!("--chdir={}", home.display()),
        format!("HOME={}", home.display()),
        "PATH=/usr/bin:/bin".to_owned(),
        "GIT_CONFIG_NOSYSTEM=1".to_owned(),
    ]
}

fn shell(host: &Host, home: &str, script: &str) {
    host.run(&format!("mkdir -p {home}"));
    let mut command = host.command("env");
    command
        .args(clean_environment(Path::new(home)))
        .args(["sh", "-e"]);
    run(&mut command, &format!("umask 022\n{script}"));
}

/// Gives `host` a list of users of its own, so that the machine needs no `git` or `sshd` user.
fn replace_users(host: &Host, passwd: &str) {
    host.enter(|| {
        for (file, text) in [("passwd", passwd), ("shadow", "")] {
            let own = format!("/run/{}.{file}", host.name());
            fs::write(&own, text).expect("a file in /run");
            let (over, none) = (format!("/etc/{file}"), None::<&str>);
            mount(
                Some(own.as_str()),
                over.as_str(),
                none,
                MsFlags::MS_BIND,
                none,
            )
            .expect("a bind mount");
        }
    });
}
