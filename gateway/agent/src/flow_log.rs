//! `--flow-log`: one JSON line for each flow that ends or is refused.
//!
//! It follows the kernel's flow events as `flows -f` does. Its cursor is stored, so the next agent goes on from there.

use std::{
    collections::HashSet,
    fs::OpenOptions,
    io::{self, Write},
    net::SocketAddr,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use byway_api::{
    events::{EventRow, Verdict},
    flow_log::{Progress, Record},
    text::plain_json,
};
use byway_datapath::Inspector;
use serde_json::json;

use crate::views::{Node, events};

/// The kernel's ring holds 0.4 s of events at 10,000 connections a second.
const PACE: Duration = Duration::from_millis(40);
/// Each retry of a refused connection is an event, and gets a line only this often.
const SAME_REFUSAL: Duration = Duration::from_secs(60);
const MAX_REFUSALS_REMEMBERED: usize = 65_536;

/// The log ends when this is dropped.
pub struct Running {
    _alive: mpsc::Sender<()>,
}

/// The file is opened for each batch, so a rotated one is made anew.
fn open(path: &Path) -> Result<Box<dyn Write>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdout()));
    }
    let file = OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path);
    Ok(Box::new(file.with_context(|| {
        format!("cannot open the flow log {}", path.display())
    })?))
}

pub fn check(path: &Path) -> Result<()> {
    open(path).map(drop)
}

/// Call it once the agent's programs are in force. With no `path`, it ends an earlier agent's recording.
pub fn start(path: Option<PathBuf>, node: Node, node_name: String) -> Result<Option<Running>> {
    let mut kernel = Inspector::open(&node.pins)?.flow_events()?;
    kernel.record_always(path.is_some())?;
    let mut progress: Progress = node.state.read_or_set_aside();
    let Some(path) = path else {
        if !progress.cursor.is_empty() {
            let _ = node.state.write(&Progress::default());
        }
        return Ok(None);
    };
    if progress.cursor.is_empty() {
        progress.cursor = events::follow(&node, None)?.next;
        let _ = node.state.write(&progress);
    }
    let mut log = Log {
        path,
        node,
        node_name,
        progress,
        unreported: 0,
        refusals: HashSet::new(),
        refusals_since: Instant::now(),
    };
    let (alive, stop) = mpsc::channel();
    // Not on a shared thread, since a write may block for long.
    thread::Builder::new()
        .name("flow-log".to_owned())
        .spawn(move || {
            while stop.recv_timeout(PACE) == Err(RecvTimeoutError::Timeout) {
                // The pins may be missing for a moment. The events wait in the kernel.
                let _ = log.turn();
            }
        })?;
    Ok(Some(Running { _alive: alive }))
}

struct Log {
    path: PathBuf,
    node: Node,
    node_name: String,
    progress: Progress,
    /// Lost, and not yet told of in the log itself.
    unreported: u64,
    refusals: HashSet<(SocketAddr, SocketAddr, String)>,
    refusals_since: Instant,
}

impl Log {
    fn turn(&mut self) -> Result<()> {
        let mut batch = events::follow(&self.node, self.progress.cursor.parse().ok())?;
        self.progress.cursor = batch.next;
        if batch.events.is_empty() && batch.lost == 0 {
            return Ok(());
        }
        batch.events.retain(|it| self.is_news(it));
        self.unreported += batch.lost;
        self.progress.lost += batch.lost;
        let (mut text, count) = (String::new(), batch.events.len() as u64);
        if self.unreported > 0 {
            let end = jiff::Timestamp::now();
            text = format!(
                "{}\n",
                json!({"end": end, "node": self.node_name, "verdict": "lost", "count": self.unreported})
            );
        }
        for event in batch.events {
            let record = Record::of(event, &self.node_name);
            self.progress.count(&record);
            text += &plain_json(&serde_json::to_string(&record)?);
            text.push('\n');
        }
        if !text.is_empty() {
            let written = open(&self.path).and_then(|mut it| Ok(it.write_all(text.as_bytes())?));
            self.progress.failure = written.as_ref().err().map(|it| format!("{it:#}"));
            match written {
                Ok(()) => {
                    (self.progress.written, self.unreported) = (self.progress.written + count, 0)
                }
                Err(_) => {
                    (self.progress.lost, self.unreported) =
                        (self.progress.lost + count, self.unreported + count)
                }
            }
        }
        self.node.state.write(&self.progress)
    }

    fn is_news(&mut self, event: &EventRow) -> bool {
        if self.refusals_since.elapsed() > SAME_REFUSAL
            || self.refusals.len() > MAX_REFUSALS_REMEMBERED
        {
            (self.refusals, self.refusals_since) = (HashSet::new(), Instant::now());
        }
        match event.verdict {
            Verdict::Opened => false,
            Verdict::Closed | Verdict::Failed => true,
            Verdict::Refused | Verdict::Blocked => {
                self.refusals
                    .insert((event.source, event.destination, event.reason.clone()))
            }
        }
    }
}
