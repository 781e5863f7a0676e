//! A running `byway flows -f`.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU32, Ordering},
};

use serde::Deserialize;

use super::{Byway, Process, eventually, wait_until};

#[derive(Clone, Debug, Deserialize)]
pub struct Event {
    pub verdict: String,
    pub protocol: String,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub translated_source: Option<SocketAddr>,
    pub pod: Option<String>,
    pub host: Option<String>,
    pub route: String,
    pub exit: String,
    pub reason: String,
    pub message: String,
    pub totals: Option<serde_json::Value>,
}

pub struct Follower(pub Process);

impl Byway {
    /// Returns once the kernel writes events for it.
    #[track_caller]
    pub fn follow(&self, arguments: &[&str]) -> Follower {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let log = format!("follower-{}.log", COUNT.fetch_add(1, Ordering::Relaxed));
        let mut command = self.command("flows");
        command.arg("-f").args(arguments);
        let process = Process::start(command, &self.state_dir.with_file_name(log));
        wait_until("flows -f has begun", || process.log().contains("following"));
        Follower(process)
    }
}

impl Follower {
    /// With `-o json`.
    pub fn events(&self) -> Vec<Event> {
        let log = self.0.log();
        let lines = log.split_inclusive('\n');
        let whole = lines.filter(|line| line.starts_with('{') && line.ends_with('\n'));
        whole
            .map(|line| serde_json::from_str(line).expect("an event"))
            .collect()
    }

    /// The first event with this verdict about the connection from `source`.
    #[track_caller]
    pub fn event(&self, verdict: &str, source: SocketAddr) -> Event {
        let is_it = |event: &Event| event.verdict == verdict && event.source == source;
        let found = eventually(|| self.events().into_iter().find(is_it));
        found.unwrap_or_else(|| panic!("{source} is not {verdict} in:\n{}", self.0.log()))
    }

    /// The first line that has `text`.
    #[track_caller]
    pub fn line(&self, text: &str) -> String {
        let find = || {
            Some(
                self.0
                    .log()
                    .lines()
                    .find(|it| it.contains(text))?
                    .to_owned(),
            )
        };
        eventually(find).unwrap_or_else(|| panic!("no {text:?} in:\n{}", self.0.log()))
    }
}
