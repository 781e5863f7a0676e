//! The oldest API server that the chart's defaults install on, as `kube-apiserver-1.30`.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::Result;

use super::conda::{self, Dependencies};
use crate::tools::Tools;

const PACKAGE: &str = "kubernetes-server=1.30.3";

pub fn provide(tools: &Tools) -> Result<()> {
    let prefix = conda::provide(tools, "kubernetes-1.30", &[PACKAGE], Dependencies::Skip)?;
    let link = tools.join("bin/kube-apiserver-1.30");
    if !link.is_symlink() {
        fs::create_dir_all(tools.join("bin"))?;
        symlink(prefix.join("bin/kube-apiserver"), link)?;
    }
    Ok(())
}
