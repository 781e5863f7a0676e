//! Gathering views one at a time on their own thread, so that a walk of the flow table never holds up a probe.

use std::sync::Arc;

use anyhow::Result;
use byway_io::runtime::Thread;
use tokio::{runtime::Handle, sync::Semaphore};

pub struct Worker {
    runtime: Handle,
    /// Jobs wait in their connections, and so go when those do.
    turn: Arc<Semaphore>,
}

impl Worker {
    pub fn spawn() -> Result<Self> {
        Ok(Self {
            runtime: Thread::Views.handle()?,
            turn: Arc::new(Semaphore::new(1)),
        })
    }

    pub async fn run<T: Send + 'static>(
        &self,
        job: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let turn = Arc::clone(&self.turn).acquire_owned().await?;
        let job = self.runtime.spawn(async move {
            let _turn = turn;
            job.await
        });
        job.await?
    }
}
