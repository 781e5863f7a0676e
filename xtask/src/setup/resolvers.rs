//! Real DNS clients: dig, c-ares's ahost, and a small program each for musl's resolver and Go's.

use std::fs;
use std::process::Command;

use anyhow::Result;

use super::{apt, conda};
use crate::process::{Run, announce};
use crate::tools::{Tools, remove_folder};

const C_SOURCE: &str = include_str!("../../../tests/src/dns/lookup.c");
const GO_SOURCE: &str = include_str!("../../../tests/src/dns/lookup.go");
/// Debian's is older than its DNS cookies.
const C_ARES: &str = "c-ares=1.34";
const GO: &str = "go-nocgo=1.25";

pub fn provide(tools: &Tools) -> Result<()> {
    apt::install(&["bind9-dnsutils"])?;
    conda::provide(tools, "c-ares", &[C_ARES], conda::Dependencies::Skip)?;
    let recipe = [GO, GO_SOURCE, C_SOURCE].join("\n");
    tools.install_once("resolvers", &recipe, |folder| {
        apt::install(&["musl-tools"])?;
        let go = conda::provide(tools, "go", &[GO], conda::Dependencies::Include)?;
        announce("Building the clients of musl's resolver and Go's");
        fs::create_dir_all(folder.join("bin"))?;
        fs::write(folder.join("lookup.c"), C_SOURCE)?;
        fs::write(folder.join("lookup.go"), GO_SOURCE)?;
        Command::new("musl-gcc")
            .args(["-static", "-o", "bin/lookup-musl", "lookup.c"])
            .current_dir(folder)
            .run()?;
        Command::new(go.join("bin/go"))
            .args(["build", "-o", "bin/lookup-go", "lookup.go"])
            .env_clear()
            .env("HOME", go.join("home"))
            .env("CGO_ENABLED", "0")
            .current_dir(folder)
            .run()?;
        // The toolchain is a hundred times the program's size, and is not needed again.
        remove_folder(&go)
    })?;
    Ok(())
}
