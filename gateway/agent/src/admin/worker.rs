//! The thread that gathers views, so that a walk of the flow table never holds up a probe.

use std::{future, sync::Arc, thread};

use anyhow::Result;
use byway_io::runtime;
use tokio::{runtime::Handle, sync::Semaphore};

pub struct Worker {
    runtime: Handle,
    /// Jobs wait in their connections, and so go when those do.
    turn: Arc<Semaphore>,
}

impl Worker {
    pub fn spawn() -> Result<Self> {
        let runtime = runtime::for_one_thread()?;
        let worker = Self {
            runtime: runtime.handle().clone(),
            turn: Arc::new(Semaphore::new(1)),
        };
        thread::Builder::new()
            .name("views".to_owned())
            .spawn(move || runtime.block_on(future::pending::<()>()))?;
        Ok(worker)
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
