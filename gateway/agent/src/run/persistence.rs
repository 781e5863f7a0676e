//! Keeping the data directory and the NRI plugin current, beside the loop.

use std::{
    env,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use byway_api::stored::Standby;
use byway_core::{
    codes::{self, warning},
    reconcile::{Document, Effect, Event, update},
};
use byway_io::{
    data::{DataDir, Saved},
    state::StateDir,
};
use tokio::{
    sync::Notify,
    task::{JoinHandle, spawn_blocking},
    time::{sleep, timeout},
};

use super::{Events, Options};
use crate::nri;

/// For a copy that has failed, and for the plugin's problems.
const INTERVAL: Duration = Duration::from_secs(2);
/// Between two copies. Many names that keep changing are copied less often.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const BYTES_PER_MILLISECOND: u64 = 100;

/// Dropping it copies the last changes.
pub struct Persistence {
    copier: Arc<Copier>,
    task: JoinHandle<()>,
}

struct Copier {
    state: StateDir,
    data: DataDir,
    saved: Mutex<Saved>,
    has_news: Notify,
}

impl Copier {
    fn save(&self) -> Result<usize> {
        let mut saved = byway_io::lock(&self.saved);
        self.data.save(&self.state, &mut saved)
    }

    fn install(
        &self,
        directory: Option<PathBuf>,
        namespace: Option<String>,
        node_name: String,
    ) -> Result<()> {
        let Some(directory) = directory else {
            // A plugin that an earlier agent installed then does nothing.
            let _ = self.data.remove::<Standby>();
            return Ok(());
        };
        nri::install(&directory)?;
        let arguments = env::args_os()
            .skip(1)
            .map(|it| it.to_string_lossy().into_owned())
            .collect();
        self.data.write(&Standby {
            arguments,
            namespace,
            node_name,
            needed_since: None,
        })
    }
}

impl Persistence {
    pub fn start(
        options: &Options,
        state: &StateDir,
        namespace: Option<String>,
        events: Events,
    ) -> Self {
        let copier = Arc::new(Copier {
            state: state.clone(),
            data: options.data.clone(),
            saved: Mutex::default(),
            has_news: Notify::new(),
        });
        let (own, directory, is_standby) =
            (copier.clone(), options.nri_dir.clone(), options.is_standby);
        let node_name = options.input.node_name();
        let task = tokio::spawn(async move {
            let (installer, wants_plugin) = (own.clone(), directory.is_some() && !is_standby);
            let installed = match is_standby {
                true => Ok(()),
                false => {
                    off_the_loop(move || installer.install(directory, namespace, node_name)).await
                }
            };
            let mut reported = Vec::new();
            loop {
                let saver = own.clone();
                let saved = off_the_loop(move || saver.save()).await;
                let mut problems = Vec::from_iter(saved.as_ref().err().map(|error| {
                    let message = format!("{error:#}, so the routes would not outlast a reboot");
                    warning(codes::DATA_DIR_UNWRITABLE, message).with_fix(
                        "mount a directory of the node's disk there, or give another --data-dir",
                    )
                }));
                problems.extend(
                    wants_plugin
                        .then(|| nri::problem(&installed, &own.state))
                        .flatten(),
                );
                if update(&mut reported, problems.clone()) {
                    let _ = events.send(Event::Persistence(problems));
                }
                let pace = Duration::from_millis(saved.unwrap_or(0) as u64 / BYTES_PER_MILLISECOND);
                if !pace.is_zero() {
                    sleep(pace.max(SHORTEST_PAUSE)).await;
                }
                let _ = timeout(INTERVAL, own.has_news.notified()).await;
            }
        });
        Self { copier, task }
    }

    /// Call it before the loop performs `effect`. The copy starts once the loop lets other tasks run.
    pub fn follow(&self, effect: &Effect) {
        if let Effect::Store(
            Document::Configuration { .. } | Document::Cluster { .. } | Document::Names { .. },
        ) = effect
        {
            self.copier.has_news.notify_one();
        }
    }
}

impl Drop for Persistence {
    fn drop(&mut self) {
        self.task.abort();
        let _ = self.copier.save();
    }
}

async fn off_the_loop<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    spawn_blocking(job).await?
}
