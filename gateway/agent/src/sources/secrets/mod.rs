//! Following what is confidential: Secrets, files and directories. Nothing read here is ever stored.

mod disk;
mod last_good;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use byway_config::{Diagnostic, SecretSource, diagnostic};
use byway_io::{runtime::Thread, secret_data::SecretData};
use inotify::Inotify;
use tokio::sync::watch;

pub use self::last_good::LastGood;
use super::watch::Watch;

/// `None` until the first read.  An error names the source.
pub type Reading = Option<Result<Arc<SecretData>, Diagnostic>>;

type Followed = Arc<Mutex<BTreeMap<SecretSource, watch::Sender<Reading>>>>;

#[derive(Clone)]
pub struct Secrets {
    followed: Followed,
    namespace: Option<String>,
}

impl Secrets {
    /// `namespace` holds the Secrets. An agent that runs from files has none.
    pub fn spawn(namespace: Option<String>) -> Result<Self> {
        // Only starting the thread can fail, so `follow` cannot.
        Thread::Sources.handle()?;
        let followed = Followed::default();
        Ok(Self {
            followed,
            namespace,
        })
    }

    /// Receivers of one source share one reader, which stops when the last of them goes.
    pub fn follow(&self, source: &SecretSource) -> watch::Receiver<Reading> {
        let mut followed = byway_io::lock(&self.followed);
        if let Some(readings) = followed.get(source) {
            return readings.subscribe();
        }
        let (readings, receiver) = watch::channel(None);
        followed.insert(source.clone(), readings.clone());
        let (secrets, source) = (self.clone(), source.clone());
        let _ = Thread::Sources.run(async move || serve(secrets, source, readings).await);
        receiver
    }
}

async fn serve(secrets: Secrets, source: SecretSource, readings: watch::Sender<Reading>) {
    let publish = |read| {
        readings.send_if_modified(|old| old.replace(read) != *old);
    };
    let reader = async {
        match (&source, &secrets.namespace) {
            (SecretSource::File(path), _) => {
                let watch = Watch::new(path.into(), disk::is_entry, Inotify::init().ok());
                let deliver = |read| {
                    publish(read);
                    true
                };
                watch.follow(deliver).await;
            }
            (SecretSource::Secret(name), Some(namespace)) => {
                byway_kube::secret::follow(namespace, name, |read| {
                    publish(read.map(SecretData::from_iter).map(Arc::new))
                })
                .await;
            }
            (SecretSource::Secret(_), None) => publish(Err(
                diagnostic!(SECRET_UNUSABLE: "{source} cannot be read without a cluster"; "write `{{file: PATH}}`, or run the agent with --kube"),
            )),
        }
        std::future::pending().await
    };
    let abandoned = async {
        loop {
            readings.closed().await;
            // Under the lock, so that nobody subscribes to a reader that is about to stop.
            let mut followed = byway_io::lock(&secrets.followed);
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
