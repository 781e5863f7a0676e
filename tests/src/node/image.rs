//! The one image that the lab's own pods run. They mount the machine's `/usr` for their programs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::lab::{find_program, run};

pub const NAME: &str = "localhost/lab:1";

/// Writes it in `dir`, as `docker save` would. By default it sleeps, so it is the pause image too.
pub fn write(dir: &Path) -> PathBuf {
    let root = dir.join("image");
    fs::create_dir_all(root.join("etc")).expect("the image's folder");
    fs::copy(find_program("busybox"), root.join("busybox")).expect("a copy of busybox");
    for folder in ["bin", "sbin", "lib", "lib64"] {
        symlink(format!("usr/{folder}"), root.join(folder)).expect("a link");
    }
    fs::write(root.join("etc/passwd"), "root:*:0:0::/root:/bin/sh\n").expect("a list of users");
    let settings = json!({"Env": ["PATH=/usr/bin"], "Cmd": ["/busybox", "sleep", "86400"]});
    pack(dir, NAME, &settings)
}

/// Makes an image's archive in `dir`, from the files in its folder `image`.
pub fn pack(dir: &Path, name: &str, settings: &Value) -> PathBuf {
    let in_dir = |line: &str| run(Command::new("sh").args(["-c", line]).current_dir(dir), "");
    let digest = in_dir("tar -cf layer.tar -C image . && sha256sum layer.tar");
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", &digest[..64])]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    for (name, content) in [("config.json", config), ("manifest.json", manifest)] {
        fs::write(dir.join(name), content.to_string()).expect(name);
    }
    in_dir("tar -cf image.tar manifest.json config.json layer.tar");
    dir.join("image.tar")
}
