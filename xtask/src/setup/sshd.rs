//! An sshd that runs from where it was unpacked.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;

use super::apt;
use crate::tools::Tools;

/// Newer releases hand each connection to these programs, which they seek at their installed paths.
const HELPERS: [(&str, &str); 2] = [
    ("SshdSessionPath", "sshd-session"),
    ("SshdAuthPath", "sshd-auth"),
];

pub fn provide(tools: &Tools) -> Result<()> {
    apt::unpack(tools, &["openssh-server"])?;
    let mut launcher = format!(
        "#!/bin/sh\nexec '{}'",
        tools.join("root/usr/sbin/sshd").display()
    );
    for (option, name) in HELPERS {
        let helper = tools.join("root/usr/lib/openssh").join(name);
        if helper.exists() {
            launcher += &format!(" -o '{option}={}'", helper.display());
        }
    }
    launcher += " \"$@\"\n";

    let path = tools.join("bin/sshd");
    if !fs::read_to_string(&path).is_ok_and(|present| present == launcher) {
        fs::create_dir_all(tools.join("bin"))?;
        fs::write(&path, launcher)?;
        fs::set_permissions(&path, Permissions::from_mode(0o755))?;
    }
    Ok(())
}
