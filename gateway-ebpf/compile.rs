//! The part of a build script that compiles eBPF programs, for a binary to carry inside it.
//!
//! `aya-build` would do, but it cannot choose the instruction set, the profile or the linker's place.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Leaves the binary `name` of `package` in `OUT_DIR`.
pub fn compile(package: &str, name: &str, inputs: &[&str]) {
    for input in inputs {
        println!("cargo::rerun-if-changed={input}");
    }
    if let Err(message) = build(package, name) {
        println!("cargo::error={message}");
    }
}

fn build(package: &str, name: &str) -> Result<(), String> {
    let out_dir = PathBuf::from(variable("OUT_DIR")?);
    let Some(linker) = find_linker().filter(|_| has_rust_src()) else {
        return leave_out_programs(&out_dir.join(name));
    };
    let target = match variable("CARGO_CFG_TARGET_ENDIAN")?.as_str() {
        "big" => "bpfeb-unknown-none",
        _ => "bpfel-unknown-none",
    };
    let flags = [
        format!(
            "--cfg=bpf_target_arch=\"{}\"",
            variable("CARGO_CFG_TARGET_ARCH")?
        ),
        format!("-Clinker={}", linker.display()),
        "-Clink-arg=--btf".into(),
        // Otherwise even sixteen bytes are zeroed by a call that goes byte by byte.
        "-Clink-arg=--disable-expand-memcpy-in-order".into(),
        "-Ctarget-cpu=v3".into(),
    ];
    let target_dir = target_dir(&out_dir);
    let output = Command::new(variable("CARGO")?)
        .args(["build", "--package", package, "--features=programs"])
        .args(["--bin", name, "--profile=ebpf", "-Zbuild-std=core"])
        .args(["--target", target, "--target-dir"])
        .arg(&target_dir)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .output()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    if !output.status.success() {
        eprintln!("{}", String::from_utf8_lossy(&output.stderr));
        std::process::exit(1);
    }
    let built = target_dir.join(target).join("ebpf").join(name);
    fs::copy(&built, out_dir.join(name))
        .map(drop)
        .map_err(|error| format!("cannot copy {}: {error}", built.display()))
}

/// A debug build goes on, so that `cargo test` needs no tools. Its agent refuses to start.
fn leave_out_programs(object: &Path) -> Result<(), String> {
    let missing = "bpf-linker or rust-src is missing: run `cargo xtask setup build`";
    if variable("PROFILE")? != "debug" {
        return Err(missing.to_owned());
    }
    println!("cargo::warning=building without the eBPF programs, since {missing}");
    // A path that does not exist makes Cargo run this again at each build.
    println!("cargo::rerun-if-changed=the-toolchain-is-missing");
    fs::write(object, []).map_err(|error| error.to_string())
}

/// Apart from the outer build's directory, which is locked, and shared by all its profiles.
fn target_dir(out_dir: &Path) -> PathBuf {
    let cargo_target = out_dir
        .ancestors()
        .find(|directory| directory.join("CACHEDIR.TAG").exists());
    cargo_target.unwrap_or(out_dir).join("programs")
}

fn variable(name: &str) -> Result<String, String> {
    env::var(name).map_err(|error| format!("{name}: {error}"))
}

/// Where `cargo xtask setup` puts it, else on `PATH`.
fn find_linker() -> Option<PathBuf> {
    let directory = |name: &str| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let cache = directory("XDG_CACHE_HOME").or_else(|| Some(directory("HOME")?.join(".cache")));
    let tools = directory("BYWAY_TOOLS").or_else(|| Some(cache?.join("byway")));
    let path = env::var_os("PATH").unwrap_or_default();
    tools
        .map(|tools| tools.join("bpf-linker/bin"))
        .into_iter()
        .chain(env::split_paths(&path))
        .map(|directory| directory.join("bpf-linker"))
        .find(|linker| linker.is_file())
}

fn has_rust_src() -> bool {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    Command::new(rustc)
        .args(["--print", "sysroot"])
        .output()
        .is_ok_and(|output| {
            let sysroot = String::from_utf8_lossy(&output.stdout);
            Path::new(sysroot.trim())
                .join("lib/rustlib/src/rust/library/core")
                .exists()
        })
}
