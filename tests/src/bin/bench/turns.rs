//! Measuring paths by turns, so that the machine's drift meets them all alike.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::load::Measure;
use crate::paths::Path;

/// A round is cut into this many turns on each path, since the machine's speed drifts within one.
pub const TURNS: u32 = 10;

#[derive(Clone, Copy)]
pub struct Pace {
    pub rounds: u16,
    /// Of one path and measure in a round.
    pub span: Duration,
}

pub struct Row {
    pub name: &'static str,
    /// For each measure, one rate per turn. Empty where the path cannot be measured.
    pub samples: Vec<Vec<f64>>,
}

/// A new server port each time, so that no measurement meets an earlier one's closed connections.
pub fn fresh_port() -> u16 {
    static USED: AtomicU32 = AtomicU32::new(0);
    // Below the ephemeral range.
    (10_000 + USED.fetch_add(1, Ordering::Relaxed) % 20_000) as u16
}

/// The first turn warms up.
pub fn take(paths: &[&Path], measures: &[Measure], pace: Pace) -> Vec<Row> {
    let row = |path: &&Path| Row {
        name: path.name,
        samples: vec![Vec::new(); measures.len()],
    };
    let mut rows: Vec<Row> = paths.iter().map(row).collect();
    for (column, &measure) in measures.iter().enumerate() {
        for turn in 0..=usize::from(pace.rounds) * TURNS as usize {
            // Each path takes its turn at going first.
            for index in (turn..turn + paths.len()).map(|it| it % paths.len()) {
                let path = paths[index];
                if path.allows(measure) {
                    let rate = measure.rate(path, fresh_port(), pace.span / TURNS);
                    rows[index].samples[column].extend((turn > 0).then_some(rate));
                }
            }
        }
    }
    rows
}
