//! Building Go modules, all with one toolchain and the same flags, so that they share Go's cache.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use anyhow::Result;

use super::conda;
use crate::process::{Run, find_program};
use crate::tools::{Tools, remove_folder};

const GO: &str = "go-nocgo>=1.26.6";
const FETCHED: &str = "go";

/// Unoptimised, since compiling takes far longer than the tests run.
pub const FLAGS: [&str; 4] = [
    "-trimpath",
    "-buildvcs=false",
    "-gcflags=all=-N -l -dwarf=false",
    "-ldflags=-s -w",
];

pub struct Module<'a> {
    go: PathBuf,
    folder: &'a Path,
}

impl<'a> Module<'a> {
    /// Writes `sources` into `folder`. Go is fetched if the one on `PATH` is too old for them.
    pub fn write(tools: &Tools, folder: &'a Path, sources: &[(&str, &str)]) -> Result<Self> {
        for (name, text) in sources {
            let path = folder.join(name);
            fs::create_dir_all(path.with_file_name(""))?;
            fs::write(path, text)?;
        }
        let go = match own_go(folder) {
            Some(go) => go,
            None => {
                conda::provide(tools, FETCHED, &[GO], conda::Dependencies::Include)?.join("bin/go")
            }
        };
        Ok(Self { go, folder })
    }

    /// Runs `go` with `line`, split at spaces, and returns its output.
    pub fn go(&self, line: &str) -> Result<String> {
        let mut go = Command::new(&self.go);
        go.args(line.split(' ')).current_dir(self.folder).read()
    }

    /// Leaves the programs in the module's `bin`.
    pub fn build(&self, arguments: &[&str]) -> Result<()> {
        Command::new(&self.go)
            .args(["build", "-o", "bin/"])
            .args(FLAGS)
            .arg(format!("-p={}", thread::available_parallelism()?))
            .args(arguments)
            .env("CGO_ENABLED", "0")
            // Compilers with one thread each, which seldom collect garbage, do the least work.
            .envs([("GOMAXPROCS", "1"), ("GOGC", "off"), ("GOMEMLIMIT", "1GiB")])
            .current_dir(self.folder)
            .run()
    }
}

/// Call it once every module is built.
pub fn remove_fetched(tools: &Tools) -> Result<()> {
    remove_folder(&tools.join(FETCHED))
}

/// The Go on `PATH`, unless it is too old for the module in `folder`.
fn own_go(folder: &Path) -> Option<PathBuf> {
    let go = find_program("go")?;
    let mut check = Command::new(&go);
    check.args(["list", "-m"]).env("GOTOOLCHAIN", "local");
    check.current_dir(folder).succeeds().then_some(go)
}
