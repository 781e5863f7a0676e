//! Traffic that runs in the background while a test disturbs the node.

use std::{
    io::Read,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use super::*;

/// Keeps the load light enough for two cores.
const PACE: Duration = Duration::from_millis(2);

/// Repeats a step, and counts the repeats.
pub struct Load {
    steps: Arc<AtomicU64>,
    _worker: Worker,
}

impl Load {
    /// Ever-new TCP, UDP and ping flows to `target`, whether or not they can be sent or get answers.
    pub fn new_flows(sender: &Host, target: Dual) -> Self {
        let sender = sender.clone();
        Self::repeat(move |step| {
            let family = Family::BOTH[usize::from(step % 2 == 1)];
            // Mostly new ports, which no remembered admission covers.
            let port = 2000 + u16::try_from(step % 5000).unwrap();
            match step / 2 % 3 {
                0 => drop(knock(&sender, Tcp, target.at(family, port))),
                1 => drop(knock(&sender, Udp, target.at(family, port))),
                _ => drop(Ping::new(&sender, target.of(family)).send(8)),
            }
        })
    }

    /// Numbered messages, each of which must come back, once and in order. None is sent twice.
    pub fn numbered_stream(connection: &Connection) -> Self {
        let mut socket = connection.socket.try_clone().unwrap();
        Self::repeat(move |number| {
            let mut echo = [0; 8];
            socket
                .send(&number.to_be_bytes())
                .and_then(|_| socket.read_exact(&mut echo))
                .unwrap_or_else(|error| panic!("message {number} was lost: {error}"));
            assert_eq!(u64::from_be_bytes(echo), number);
        })
    }

    /// Waits until a few more steps are done.
    #[track_caller]
    pub fn advance(&self) {
        let goal = self.steps.load(Ordering::Relaxed) + 12;
        wait_until("the traffic goes on", || {
            self.steps.load(Ordering::Relaxed) >= goal
        });
    }

    fn repeat(mut step: impl FnMut(u64) + Send + 'static) -> Self {
        let steps = Arc::new(AtomicU64::new(0));
        let done = Arc::clone(&steps);
        let worker = Worker::repeat(move || {
            step(done.load(Ordering::Relaxed));
            done.fetch_add(1, Ordering::Relaxed);
            thread::sleep(PACE);
        });
        Self {
            steps,
            _worker: worker,
        }
    }
}
