//! An archive that is both an OCI image layout and what `docker save` writes.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{VERSION, copy, copy_licences, pack};
use crate::process::Run;

/// With no registry in its name, a node that lacks the image would ask a public one for it.
const REPOSITORY: &str = "localhost/byway";
const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

pub fn write(binary: &Path, staging: &Path, archive: &Path) -> Result<()> {
    let root = staging.join("root");
    copy(binary, &root.join("usr/bin/byway"))?;
    copy_licences(&root.join("usr/share/doc/byway"))?;
    let layer = staging.join("layer.tar");
    pack(&root, &layer)?;

    let layout = Layout(staging.join("layout"));
    fs::create_dir_all(layout.0.join("blobs/sha256"))?;
    let layer = layout.add_file("application/vnd.oci.image.layer.v1.tar", &layer)?;
    let config = json!({
        "architecture": architecture(),
        "os": "linux",
        "config": {
            "Entrypoint": ["byway"],
            "Env": ["PATH=/usr/bin"],
            "Labels": {
                "org.opencontainers.image.title": "byway",
                "org.opencontainers.image.version": VERSION,
                "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
            },
        },
        "rootfs": {"type": "layers", "diff_ids": [layer.descriptor["digest"]]},
    });
    let config = layout.add_json("application/vnd.oci.image.config.v1+json", &config)?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "config": config.descriptor,
        "layers": [layer.descriptor],
    });
    let mut manifest = layout.add_json(MANIFEST_TYPE, &manifest)?.descriptor;

    let reference = format!("{REPOSITORY}:{VERSION}");
    manifest["annotations"] = json!({
        "io.containerd.image.name": reference,
        "org.opencontainers.image.ref.name": VERSION,
    });
    let for_docker =
        json!([{"Config": config.path, "RepoTags": [reference], "Layers": [layer.path]}]);
    for (name, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        (
            "index.json",
            json!({"schemaVersion": 2, "manifests": [manifest]}),
        ),
        ("manifest.json", for_docker),
    ] {
        fs::write(layout.0.join(name), content.to_string())?;
    }
    pack(&layout.0, archive)
}

struct Layout(PathBuf);

struct Blob {
    descriptor: Value,
    path: String,
}

impl Layout {
    fn add_json(&self, media_type: &str, content: &Value) -> Result<Blob> {
        let draft = self.0.join("draft");
        fs::write(&draft, content.to_string())?;
        self.add_file(media_type, &draft)
    }

    /// Moves `file` into the layout.
    fn add_file(&self, media_type: &str, file: &Path) -> Result<Blob> {
        let printed = Command::new("sha256sum").arg("--zero").arg(file).read()?;
        let (digest, _) = printed
            .split_once(' ')
            .context("no digest from sha256sum")?;
        let descriptor = json!({
            "mediaType": media_type,
            "digest": format!("sha256:{digest}"),
            "size": file.metadata()?.len(),
        });
        let path = format!("blobs/sha256/{digest}");
        fs::rename(file, self.0.join(&path))?;
        Ok(Blob { descriptor, path })
    }
}

/// OCI uses Go's names.
fn architecture() -> &'static str {
    match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}
