//! An archive that is both an OCI image layout and what `docker save` writes.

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
const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";

/// `docker save` has room for one architecture, which is the first.
pub fn write(binaries: &[(&str, PathBuf)], staging: &Path, archive: &Path) -> Result<()> {
    let layout = Layout(staging.join("layout"));
    fs::create_dir_all(layout.0.join("blobs/sha256"))?;
    let reference = format!("{REPOSITORY}:{VERSION}");
    let (mut manifests, mut for_docker) = (Vec::new(), None);
    for (architecture, binary) in binaries {
        let (manifest, config, layer) = add_image(&layout, architecture, binary, staging)?;
        manifests.push(manifest);
        for_docker.get_or_insert(
            json!([{"Config": config.path, "RepoTags": [reference], "Layers": [layer.path]}]),
        );
    }
    let index = json!({"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": manifests});
    let mut index = layout.add_json(INDEX_TYPE, &index)?.descriptor;
    index["annotations"] = json!({
        "io.containerd.image.name": reference,
        "org.opencontainers.image.ref.name": VERSION,
    });
    for (name, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        (
            "index.json",
            json!({"schemaVersion": 2, "manifests": [index]}),
        ),
        ("manifest.json", json!(for_docker)),
    ] {
        fs::write(layout.0.join(name), content.to_string())?;
    }
    pack(&layout.0, archive)
}

/// Gives the manifest's descriptor, the configuration and the layer.
fn add_image(
    layout: &Layout,
    architecture: &str,
    binary: &Path,
    staging: &Path,
) -> Result<(Value, Blob, Blob)> {
    let root = staging.join("root");
    copy(binary, &root.join("usr/bin/byway"))?;
    copy_licences(&root.join("usr/share/doc/byway"))?;
    let layer = staging.join("layer.tar");
    pack(&root, &layer)?;
    let layer = layout.add_file("application/vnd.oci.image.layer.v1.tar", &layer)?;
    let architecture = oci_name(architecture);
    let config = json!({
        "architecture": architecture,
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
    manifest["platform"] = json!({"architecture": architecture, "os": "linux"});
    Ok((manifest, config, layer))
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
fn oci_name(architecture: &str) -> &str {
    match architecture {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}
