//! The few files that a guest needs before it can see the host's.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::kernel::Image;

const PACK: &str = r#"find modules -name '*.xz' -exec "$0" unxz {} +
                    find . | "$0" cpio -o -H newc >../initramfs.cpio"#;

pub fn build(scratch: &Path, image: &Image, job: &str) -> Result<PathBuf> {
    let tree = scratch.join("initramfs");
    fs::create_dir_all(tree.join("modules"))?;
    let own = image.usr.as_ref().map(|usr| usr.join("bin/busybox"));
    fs::copy(own.unwrap_or(static_busybox()?), tree.join("busybox"))?;
    if let Some(usr) = &image.usr {
        fs::write(tree.join("usr-on-host"), usr.as_os_str().as_encoded_bytes())?;
    }
    fs::write(tree.join("job"), job)?;
    fs::write(tree.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(tree.join("init"), Permissions::from_mode(0o755))?;
    let modules = image.module_files(&["virtio_pci", "virtiofs", "overlay"])?;
    for (order, module) in modules.iter().enumerate() {
        let name = module.file_name().unwrap_or_default().display();
        fs::copy(module, tree.join(format!("modules/{order:02}-{name}")))?;
    }

    let packed = Command::new("sh")
        .args(["-ec", PACK])
        .arg(static_busybox()?)
        .current_dir(&tree)
        .output()?;
    ensure!(
        packed.status.success(),
        "{}",
        String::from_utf8_lossy(&packed.stderr)
    );
    Ok(scratch.join("initramfs.cpio"))
}

fn static_busybox() -> Result<PathBuf> {
    let tools = super::tools_folder()?;
    ["root/usr/bin/busybox", "root/bin/busybox"]
        .map(|path| tools.join(path))
        .into_iter()
        .find(|path| path.exists())
        .context("no busybox: run `cargo xtask setup vm`")
}
