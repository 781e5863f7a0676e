//! Prometheus, promtool and a browser.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::Result;

use super::apt;
use crate::process::find_program;
use crate::tools::Tools;

/// Unlike Debian's `chromium`, it needs no desktop libraries.
const SHELL: &str = "chromium-headless-shell";

pub fn provide(tools: &Tools) -> Result<()> {
    apt::unpack(tools, &["prometheus"])?;
    // Newer releases have it in a package of its own.
    if !tools.join("root/usr/bin/promtool").exists() {
        apt::unpack(tools, &["promtool"])?;
    }
    provide_browser(tools)
}

fn provide_browser(tools: &Tools) -> Result<()> {
    let (unpacked, link) = (
        tools.join("root/usr/lib/chromium").join(SHELL),
        tools.join("bin/chromium"),
    );
    let browser = if unpacked.exists() || (!link.exists() && apt::offers(SHELL)?) {
        apt::unpack(tools, &[SHELL, "chromium-common"])?;
        Some(unpacked)
    } else {
        // Ubuntu has Chromium only as a snap, which cannot run in the lab's mounts.
        find_program("google-chrome")
    };
    let Some(browser) = browser else {
        eprintln!("warning: apt has no {SHELL}; install Google Chrome, or the page's tests fail");
        return Ok(());
    };
    if !fs::read_link(&link).is_ok_and(|present| present == browser) {
        fs::create_dir_all(tools.join("bin"))?;
        let _ = fs::remove_file(&link);
        symlink(browser, link)?;
    }
    Ok(())
}
