//! Packages from the distribution: installed, or only unpacked where that would start a service.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Result, ensure};

use crate::process::{Run, announce, env_as_root, find_program, is_root, require_root};
use crate::tools::{Tools, remove_folder};

pub fn install(packages: &[&str]) -> Result<()> {
    let missing: Vec<&str> = packages
        .iter()
        .copied()
        .filter(|name| !is_installed(name))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    refresh_index(&missing)?;
    announce(&format!("Installing with apt: {}", missing.join(" ")));
    env_as_root()
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install"])
        .args(["--yes", "--quiet", "--no-install-recommends"])
        .args(missing)
        .run()
}

/// Unpacks `packages` into `<tools>/root`, and installs the shared libraries that they need.
pub fn unpack(tools: &Tools, packages: &[&str]) -> Result<()> {
    let root = tools.join("root");
    // The stamp lists the libraries: the tools folder may be restored onto a machine without them.
    let stamp = root.join(format!(".unpacked-{}", packages.join("+")));
    if let Ok(libraries) = fs::read_to_string(&stamp) {
        return install(&libraries.lines().collect::<Vec<_>>());
    }
    refresh_index(packages)?;
    let plan = apt_get()
        .args(["install", "--simulate", "--no-install-recommends"])
        .args(packages)
        .read()?;
    let libraries = shared_libraries(&plan);
    install(&libraries)?;

    announce(&format!(
        "Unpacking into {}: {}",
        root.display(),
        packages.join(" ")
    ));
    let downloads = tools.join("downloads");
    remove_folder(&downloads)?;
    fs::create_dir_all(&downloads)?;
    // apt's own sandbox user cannot write below a home folder.
    apt_get()
        .args(["download", "--option", "APT::Sandbox::User=root"])
        .args(packages)
        .current_dir(&downloads)
        .run()?;
    for archive in fs::read_dir(&downloads)? {
        Command::new("dpkg")
            .arg("--extract")
            .arg(archive?.path())
            .arg(&root)
            .run()?;
    }
    remove_folder(&downloads)?;
    Ok(fs::write(stamp, libraries.join("\n"))?)
}

pub fn offers(package: &str) -> Result<bool> {
    refresh_index(&[package])?;
    let shown = Command::new("apt-cache").args(["show", package]).output()?;
    Ok(!shown.stdout.is_empty())
}

/// The libraries in a simulated install. The rest serves the packages' services, which never run.
fn shared_libraries(plan: &str) -> Vec<&str> {
    plan.lines()
        .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next())
        .filter(|name| name.starts_with("lib") && !name.starts_with("libpam-"))
        .filter(|name| !name.contains("perl") && !name.starts_with("libjs-"))
        .collect()
}

fn is_installed(package: &str) -> bool {
    Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}\n", package])
        .output()
        .is_ok_and(|output| {
            output
                .stdout
                .split(|byte| *byte == b'\n')
                .any(|line| line == b"installed")
        })
}

fn refresh_index(wanted: &[&str]) -> Result<()> {
    static REFRESHED: OnceLock<()> = OnceLock::new();
    if REFRESHED.set(()).is_err() {
        return Ok(());
    }
    ensure!(
        find_program("apt-get").is_some(),
        "set-up needs Debian or Ubuntu, to get: {}",
        wanted.join(" ")
    );
    require_root("install packages")?;
    announce("Refreshing apt's package lists");
    // One broken third-party source fails the refresh, and yet all that we need may be listed.
    if let Err(error) = env_as_root().args(["apt-get", "update", "-qq"]).run() {
        eprintln!("warning: {error}");
    }
    Ok(())
}

fn apt_get() -> Command {
    let mut command = Command::new("apt-get");
    command.arg("--quiet").env("LC_ALL", "C");
    command
}

/// mmdebstrap reaches any release of Debian from any distribution, and leaves apt's sources alone.
pub fn extract(release: &str, packages: &str, folder: &Path) -> Result<()> {
    extract_for("amd64", release, packages, folder)
}

pub fn extract_for(architecture: &str, release: &str, packages: &str, folder: &Path) -> Result<()> {
    install(&["mmdebstrap", "debian-archive-keyring", "gpg"])?;
    let mode = if is_root() { "root" } else { "chrootless" };
    Command::new("mmdebstrap")
        .args([
            "--mode",
            mode,
            "--variant=extract",
            "--architectures",
            architecture,
        ])
        .args(["--include", packages, release])
        .arg(folder)
        .run()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_libraries_are_taken_from_a_plan() {
        let plan = "The following NEW packages will be installed:\n  libwrap0 openssh-server\n\
                    Inst libwrap0 (7.6.q-32 Debian:12/oldstable [amd64])\n\
                    Inst libpam-systemd (252 Debian:12/oldstable [amd64])\n\
                    Inst openssh-server (1:9.2p1 Debian:12/oldstable [amd64])\n\
                    Conf libwrap0 (7.6.q-32 Debian:12/oldstable [amd64])\n";
        assert_eq!(super::shared_libraries(plan), ["libwrap0"]);
    }
}
