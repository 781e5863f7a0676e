//! byway as a plugin of the container runtime's Node Resource Interface.
//!
//! The runtime starts it from the node's disk, before any pod. When no agent runs, it starts a standby.

mod plugin;
mod ttrpc;

use std::{
    fs,
    io::{self, ErrorKind},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use byway_api::stored::{Sandboxes, Stored};
use byway_config::problem::Problem;
use byway_core::codes::{self, warning};
use byway_io::{data::rename_durably, state::StateDir};

pub use self::plugin::serve;

/// The runtime calls its plugins in the order of these numbers.
pub const NAME: &str = "90-byway";
const OWN_PROGRAM: &str = "/proc/self/exe";
const RUNTIMES_SOCKET: &str = "/run/nri/nri.sock";

/// Copies this program into the runtime's `directory`.
///
/// containerd 1.7 does not start if a plugin fails to. So the copy is tried first, and it is whole or absent.
pub(crate) fn install(directory: &Path) -> Result<()> {
    let (plugins, staged) = (directory.join("plugins"), directory.join("byway.new"));
    let installed = plugins.join(NAME);
    let install = || {
        if is_copy(&installed)? {
            return Ok(());
        }
        fs::create_dir_all(&plugins)?;
        fs::copy(OWN_PROGRAM, &staged)?;
        let tried = Command::new(&staged).arg("--version").output()?;
        ensure!(tried.status.success(), "the copy does not run");
        Ok(rename_durably(&staged, &installed)?)
    };
    install()
        .inspect_err(|_| drop(fs::remove_file(&staged)))
        .with_context(|| format!("cannot install {}", installed.display()))
}

/// In pieces, since the agent's memory is small beside the program.
fn is_copy(installed: &Path) -> io::Result<bool> {
    use io::BufRead;
    let open =
        |path: &Path| fs::File::open(path).map(|it| io::BufReader::with_capacity(1 << 16, it));
    let (mut own, Ok(mut other)) = (open(OWN_PROGRAM.as_ref())?, open(installed)) else {
        return Ok(false);
    };
    loop {
        let (ours, theirs) = (own.fill_buf()?, other.fill_buf()?);
        if ours != theirs || ours.is_empty() {
            return Ok(ours == theirs);
        }
        let len = ours.len();
        own.consume(len);
        other.consume(len);
    }
}

pub(crate) fn remove(directory: &Path) -> Result<()> {
    let installed = directory.join("plugins").join(NAME);
    match fs::remove_file(&installed) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound) || !installed.exists() => {
            return Ok(());
        }
        removed => removed.with_context(|| format!("cannot remove {}", installed.display()))?,
    }
    // Unless they hold another's plugins.
    let _ = fs::remove_dir(directory.join("plugins")).and_then(|()| fs::remove_dir(directory));
    Ok(())
}

/// Why the runtime will not start the plugin at the next boot.
pub(crate) fn problem(installed: &Result<()>, state: &StateDir) -> Option<Problem> {
    let has_nri =
        || Path::new(RUNTIMES_SOCKET).exists() || state.path().join(Sandboxes::FILE).exists();
    let (why, fix) = match installed {
        Err(error) => (
            format!("{error:#}"),
            "make that directory writable, or drain the node before a reboot",
        ),
        Ok(()) if has_nri() => return None,
        Ok(()) => (
            "the container runtime has NRI turned off".to_owned(),
            "use containerd 2, or turn NRI on in containerd 1.7 or CRI-O",
        ),
    };
    let message = format!("{why}, so after a reboot pods can go direct until the agent starts");
    Some(warning(codes::BOOT_UNPROTECTED, message).with_fix(fix))
}
