//! Following what is confidential: Secrets, files and directories. Nothing read here is ever stored.

mod disk;
mod last_good;

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;
use byway_config::SecretSource;
use byway_io::{runtime::Thread, secret_data::SecretData};
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::sync::{mpsc, watch};

pub use self::last_good::LastGood;

/// `None` until the first read. An error names the source and the fix.
pub type Reading = Option<Result<Arc<SecretData>, String>>;

type Followed = Arc<Mutex<BTreeMap<SecretSource, watch::Sender<Reading>>>>;

#[derive(Clone)]
pub struct Secrets {
    followed: Followed,
    to_start: mpsc::UnboundedSender<(SecretSource, watch::Sender<Reading>)>,
}

impl Secrets {
    /// `namespace` holds the Secrets. An agent that runs from files has none.
    pub fn spawn(namespace: Option<String>) -> Result<Self> {
        let (to_start, mut requests) = mpsc::unbounded_channel();
        let secrets = Self {
            followed: Followed::default(),
            to_start,
        };
        let followed = secrets.followed.clone();
        Thread::Sources.run(async move || {
            let mut readers = FuturesUnordered::new();
            loop {
                tokio::select! {
                    Some((source, readings)) = requests.recv() => {
                        readers.push(serve(source, readings, namespace.as_deref(), &followed));
                    }
                    Some(()) = readers.next() => {}
                    else => return,
                }
            }
        })?;
        Ok(secrets)
    }

    /// Receivers of one source share one reader, which stops when the last of them goes.
    pub fn follow(&self, source: &SecretSource) -> watch::Receiver<Reading> {
        let mut followed = self.followed.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(readings) = followed.get(source) {
            return readings.subscribe();
        }
        let (readings, receiver) = watch::channel(None);
        followed.insert(source.clone(), readings.clone());
        let _ = self.to_start.send((source.clone(), readings));
        receiver
    }
}

async fn serve(
    source: SecretSource,
    readings: watch::Sender<Reading>,
    namespace: Option<&str>,
    followed: &Followed,
) {
    let publish = |read: Result<SecretData, String>| {
        let new = Some(read.map(Arc::new));
        readings.send_if_modified(|old| std::mem::replace(old, new) != *old);
    };
    let reader = async {
        match (&source, namespace) {
            (SecretSource::File(path), _) => disk::follow(Path::new(path), publish).await,
            (SecretSource::Secret(name), Some(namespace)) => {
                byway_kube::secret::follow(namespace, name, |read| {
                    publish(read.map(SecretData::from_iter))
                })
                .await;
            }
            (SecretSource::Secret(_), None) => publish(Err(format!(
                "{source} cannot be read without a cluster; write `{{file: PATH}}`, or run the agent with --kube"
            ))),
        }
        std::future::pending().await
    };
    let abandoned = async {
        loop {
            readings.closed().await;
            // Under the lock, so that nobody subscribes to a reader that is about to stop.
            let mut followed = followed.lock().unwrap_or_else(PoisonError::into_inner);
            if readings.is_closed() {
                followed.remove(&source);
                return;
            }
        }
    };
    tokio::select! {
        () = reader => {}
        () = abandoned => {}
    }
}

#[cfg(test)]
mod tests;
