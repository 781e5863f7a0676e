//! Two cores against one, and latency on one core while the other makes load.

use std::{sync::Barrier, thread, time::Duration};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use crate::{
    load::{self, Measure},
    paths::{self, Path, check_use, kubernetes_node},
    table::{head_of, line, median, quotients, ratio},
    turns::{Pace, TURNS, fresh_port},
};

const THIS: Pid = Pid::from_raw(0);
const LOADS: [&str; 3] = [
    "Separate flows",
    "One flow, a direction on each",
    "New connections",
];

pub fn allowed() -> Vec<usize> {
    let allowed = sched_getaffinity(THIS).expect("the allowed cores");
    (0..CpuSet::count())
        .filter(|core| allowed.is_set(*core) == Ok(true))
        .collect()
}

/// Threads and programs started later inherit the core, so a rate reflects the whole path's cost.
pub fn pin_to(core: usize) {
    let mut one = CpuSet::new();
    one.set(core).expect("a valid core");
    sched_setaffinity(THIS, &one).expect("pinning to a core");
}

/// Runs `job` on each of `cores` at once, with its place among them.
fn on_each<T: Send>(cores: &[usize], job: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let start = Barrier::new(cores.len());
    thread::scope(|scope| {
        let spawn = |(place, &core)| {
            let (start, job) = (&start, &job);
            scope.spawn(move || {
                pin_to(core);
                start.wait();
                job(place)
            })
        };
        let threads = Vec::from_iter(cores.iter().enumerate().map(spawn));
        threads
            .into_iter()
            .map(|it| it.join().expect("a core's thread"))
            .collect()
    })
}

pub fn measure(pace: Pace) -> String {
    let allowed = allowed();
    let cores: &[usize; 2] = allowed.last_chunk().expect("two cores");
    let (ours, byway) = paths::byway(kubernetes_node(), &[]);
    let paths = [ours, paths::floor(), paths::masquerade(kubernetes_node())];
    let text = scaling(&paths, cores, pace) + "\n" + &latency(&paths, cores, pace);
    check_use(&byway);
    text
}

/// One sample of each path for each turn. The paths take turns at going first.
fn by_turns<T>(paths: &[Path; 3], pace: Pace, sample: impl Fn(&Path) -> T) -> [Vec<T>; 3] {
    let mut samples = [(); 3].map(|()| Vec::new());
    for turn in 0..usize::from(pace.rounds) * TURNS as usize {
        for index in (turn..turn + 3).map(|it| it % 3) {
            samples[index].push(sample(&paths[index]));
        }
    }
    samples
}

fn scaling(paths: &[Path; 3], cores: &[usize; 2], pace: Pace) -> String {
    let span = pace.span / TURNS;
    let columns = [0, 1, 2].map(|load| {
        by_turns(paths, pace, |path| {
            rate(load, path, cores, span) / rate(load, path, &cores[1..], span)
        })
    });
    let row = |index: usize| {
        line(
            paths[index].name,
            columns
                .iter()
                .map(|it| format!("{:.2}", median(&it[index]))),
        )
    };
    let against_floor = columns.iter().map(|[ours, floor, _]| ratio(ours, floor));
    head_of("Two cores against one", &LOADS)
        + &[0, 1, 2].map(row).concat()
        + &line("byway's scaling against the floor's", against_floor)
}

/// The sum over `cores`, for one of [`LOADS`].
fn rate(load: usize, path: &Path, cores: &[usize], span: Duration) -> f64 {
    let rates = if load == 1 {
        let ends = load::datagram_flow(path, fresh_port()).expect("a flow");
        on_each(cores, |place| {
            load::per_second(span, || load::burst(&ends[place], &ends[1 - place]))
                .expect("datagrams")
        })
    } else {
        let measure = if load == 0 {
            Measure::Datagrams
        } else {
            Measure::Connections
        };
        on_each(cores, |_| measure.rate(path, fresh_port(), span))
    };
    rates.iter().sum()
}

fn latency(paths: &[Path; 3], cores: &[usize; 2], pace: Pace) -> String {
    let span = pace.span / TURNS;
    let percentiles = by_turns(paths, pace, |path| {
        let mut times = on_each(cores, |place| match place {
            0 => vec![Measure::Connections.rate(path, fresh_port(), span)],
            _ => load::latencies(path, fresh_port(), span).expect("round trips"),
        })
        .remove(1);
        times.sort_by(f64::total_cmp);
        [50, 99].map(|percent| times[times.len() * percent / 100])
    });
    let column =
        |path: usize, it: usize| Vec::from_iter(percentiles[path].iter().map(|both| both[it]));
    let row = |path: usize| {
        let own = [0, 1].map(|it| format!("{:.1}", median(&column(path, it))));
        let ours = [0, 1].map(|it| {
            format!(
                "{:.3}",
                median(&quotients(&column(0, it), &column(path, it)))
            )
        });
        line(paths[path].name, own.into_iter().chain(ours))
    };
    let headings = [
        "p50, µs",
        "p99, µs",
        "byway's p50 against it",
        "byway's p99 against it",
    ];
    head_of("A round trip under load", &headings) + &[0, 1, 2].map(row).concat()
}
