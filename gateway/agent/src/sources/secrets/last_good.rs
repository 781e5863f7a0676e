//! Keeping the last good certificates or credentials through a bad rotation.

use std::sync::Arc;

use byway_config::{Diagnostic, SecretSource};
use byway_io::secret_data::SecretData;
use tokio::sync::watch;

use super::{Reading, Secrets};

type Build<T> = Box<dyn Fn(&SecretData) -> Result<T, Diagnostic> + Send + Sync>;

/// What was last built from a source. It is built again only when the source changes.
pub struct LastGood<T> {
    source: SecretSource,
    readings: watch::Receiver<Reading>,
    build: Build<T>,
    value: Option<Arc<T>>,
    error: Option<Diagnostic>,
}

impl<T> LastGood<T> {
    /// It holds nothing until [`LastGood::changed`] has returned.
    pub fn follow(
        secrets: &Secrets,
        source: &SecretSource,
        build: impl Fn(&SecretData) -> Result<T, Diagnostic> + Send + Sync + 'static,
    ) -> Self {
        let mut readings = secrets.follow(source);
        readings.mark_changed();
        Self {
            source: source.clone(),
            readings,
            build: Box::new(build),
            value: None,
            error: None,
        }
    }

    /// Waits for the first reading or the next, and takes it in. It is safe to cancel.
    pub async fn changed(&mut self) {
        let reading = loop {
            if self.readings.changed().await.is_err() {
                return std::future::pending().await;
            }
            if let Some(reading) = self.readings.borrow_and_update().clone() {
                break reading;
            }
        };
        let at_source = |error: Diagnostic| error.about(&self.source);
        match reading.and_then(|data| (self.build)(&data).map_err(at_source)) {
            Ok(value) => (self.value, self.error) = (Some(Arc::new(value)), None),
            Err(error) => self.error = Some(error),
        }
    }

    pub fn value(&self) -> Option<Arc<T>> {
        self.value.clone()
    }

    /// What is wrong with the source now. It names the source.
    pub fn error(&self) -> Option<&Diagnostic> {
        self.error.as_ref()
    }
}
