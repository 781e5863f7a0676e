//! The key by which agents know each other's packets. The first gateway makes it, and a Secret holds it.

use std::{future::pending, time::Duration};

use byway_config::{SecretSource, problem::Problem};
use byway_core::codes::{self, warning};
use byway_io::{clock, runtime::Thread};
use byway_kube::{
    gateways::{KEY_ENTRY, KEY_SECRET, store_key},
    leases::Home,
};
use tokio::sync::watch;

use crate::{exits::Context, sources::secrets::Reading};

const BETWEEN_TRIES: Duration = Duration::from_secs(3);

pub struct Key {
    /// Once known it is kept, also by the kernel, whatever becomes of the Secret or the API server.
    pub value: Option<[u64; 2]>,
    readings: Option<watch::Receiver<Reading>>,
    next_try: Duration,
    failure: watch::Sender<Option<String>>,
}

impl Key {
    pub fn resume(value: Option<[u64; 2]>) -> Self {
        Self {
            value,
            readings: None,
            next_try: Duration::ZERO,
            failure: watch::Sender::default(),
        }
    }

    pub fn refresh(
        &mut self,
        is_needed: bool,
        may_make: bool,
        context: &Context,
        home: Option<&Home>,
    ) {
        let Some(home) = home.filter(|_| is_needed) else {
            self.readings = None;
            return;
        };
        let readings = self.readings.get_or_insert_with(|| {
            context
                .secrets
                .follow(&SecretSource::Secret(KEY_SECRET.to_owned()))
        });
        let Some(reading) = readings.borrow_and_update().clone() else {
            return;
        };
        match reading.as_ref().ok().and_then(|it| it.get(KEY_ENTRY)) {
            Some(bytes) => self.value = bytemuck::try_pod_read_unaligned(bytes).ok().or(self.value),
            None if may_make && clock::now() >= self.next_try => {
                self.next_try = clock::now() + BETWEEN_TRIES;
                let (key, namespace, failure) = (
                    self.value.unwrap_or_else(rand::random),
                    home.namespace.clone(),
                    self.failure.clone(),
                );
                let _ = Thread::Sources.run(async move || {
                    let stored = store_key(&namespace, bytemuck::bytes_of(&key)).await;
                    failure.send_replace(stored.err().map(|it| it.message));
                });
            }
            None => {}
        }
    }

    pub async fn changed(&mut self) {
        if let Some(readings) = &mut self.readings
            && readings.changed().await.is_ok()
        {
            return;
        }
        pending().await
    }

    pub fn problem(&self) -> Option<Problem> {
        let why = match (self.value, &*self.failure.borrow()) {
            (Some(_), _) => return None,
            (None, Some(failure)) => {
                format!("cannot store a key in the Secret {KEY_SECRET}: {failure}")
            }
            (None, None) => {
                format!("the Secret {KEY_SECRET} cannot be read, or has no key of 16 bytes yet")
            }
        };
        let fix = "apply the chart's Secret and Role, and see `byway status` on a gateway";
        Some(warning(codes::GATEWAY_KEY_MISSING, why).with_fix(fix))
    }
}
