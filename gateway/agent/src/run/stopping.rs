//! How an agent ends: on a signal, or after it has handed over.

use std::{io, time::Duration};

use byway_io::state::StateDir;
use byway_proxy::Relay;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::SetOnce,
    time::{Instant, sleep, timeout},
};

use super::{Options, effects::Relaying, handover::Successor};

/// A successor that is away for this long has failed, or byway is being removed.
const ABSENCE: Duration = Duration::from_secs(10);

pub struct Signals([Signal; 2]);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Serves the open proxied connections to their end. It then waits for its signal, since the kubelet
/// would start an agent again that ended by itself. That is just what a failed successor calls for.
pub async fn retire(
    successor: Successor,
    relaying: Relaying,
    relay: &Relay,
    options: &Options,
    state: &StateDir,
    mut signals: Signals,
) {
    tracing::info!("handing over to a newer agent");
    let is_to_stop = SetOnce::new();
    let drained = async {
        successor.await_take_over(relaying, relay).await;
        relay.drained().await;
        is_to_stop.wait().await;
    };
    let out_of_time = async {
        if !options.is_standby {
            signals.next().await;
        }
        let _ = is_to_stop.set(());
        let _ = timeout(options.handover_drain, signals.next()).await;
    };
    tokio::select! {
        () = drained => {}
        () = out_of_time => {}
        () = absence(StateDir::new(state.path())) => tracing::info!("the newer agent has gone"),
    }
    relay.drain(Duration::ZERO).await;
}

async fn absence(state: StateDir) {
    let mut seen_at = Instant::now();
    while seen_at.elapsed() < ABSENCE {
        sleep(Duration::from_secs(1)).await;
        if state.is_agent_running() {
            seen_at = Instant::now();
        }
    }
}
