//! What users install, built when a test first asks for it.

use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use crate::lab::run;

/// `BYWAY_DIST`, or else a debug build: optimising would take as long as all the tests.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| match env::var_os("BYWAY_DIST") {
    Some(chosen) => path::absolute(chosen).expect("the working directory"),
    None => {
        run(
            as_builder("cargo").args(["xtask", "dist", "--debug", "--native"]),
            "",
        );
        target().join("dist")
    }
});

pub fn tarball() -> PathBuf {
    ending_in(&format!("{}-linux.tar.gz", env::consts::ARCH))
}

pub fn chart() -> PathBuf {
    ending_in(".tgz")
}

pub fn image() -> PathBuf {
    ending_in(".image.tar")
}

fn ending_in(suffix: &str) -> PathBuf {
    let files = fs::read_dir(&*FOLDER).expect("the folder of `cargo xtask dist`");
    let mut paths = files.flatten().map(|file| file.path());
    let found = paths.find(|path| path.to_string_lossy().ends_with(suffix));
    found.unwrap_or_else(|| panic!("no *{suffix} in {}", FOLDER.display()))
}

/// A path in the checkout.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// Cargo's target folder. A test is `<target>/debug/deps/NAME`.
pub fn target() -> PathBuf {
    let own = env::current_exe().expect("this program's path");
    own.ancestors().nth(3).expect("a target folder").to_owned()
}

/// Runs in the checkout as the user who compiled the tests, who has the toolchain and owns the build.
pub fn as_builder(program: &str) -> Command {
    let owner = target().metadata().expect("the target folder").uid();
    let mut command = Command::new(if owner == 0 { "env" } else { "sudo" });
    if owner != 0 {
        command.args(["--set-home", "--user", &format!("#{owner}"), "env"]);
    }
    // Cargo describes the tests in these, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    for name in ["PATH", "BYWAY_TOOLS", "RUSTUP_TOOLCHAIN"] {
        command.args(env::var(name).map(|value| format!("{name}={value}")));
    }
    command.arg(format!("CARGO_TARGET_DIR={}", target().display()));
    command.arg(program).current_dir(checkout(""));
    command
}
