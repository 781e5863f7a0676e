//! Following `--config`.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use byway_config::Origin;
use byway_io::runtime::Thread;
use inotify::Inotify;

use super::{
    files::{self, Files},
    watch::{Contents, Watch},
};

/// Calls `deliver` with the files now and after each change, until it returns false.
pub fn spawn(path: PathBuf, deliver: impl Fn(Files) -> bool + Send + 'static) -> Result<()> {
    let inotify = Inotify::init()
        .context("cannot watch the configuration; raise fs.inotify.max_user_instances")?;
    let watch = move || Watch::new(path, files::has_configuration_name, Some(inotify));
    Ok(Thread::Sources.run(async move || watch().follow(deliver).await)?)
}

impl Contents for Files {
    const REREAD: Duration = Duration::from_secs(5);

    fn read(path: &Path) -> Self {
        files::read(path)
    }

    fn filled(&self) -> BTreeSet<&str> {
        let paths = self.sources.iter().filter_map(|it| match &it.origin {
            Origin::File { path } if !it.text.is_empty() => Some(path.as_str()),
            _ => None,
        });
        paths.collect()
    }
}
