//! Scenarios that share a costly fixture, each reported as a test of its own.
//!
//! The standard harness gives tests no order and no way to share, so a suite with [`scenarios!`]
//! uses libtest-mimic. It has `harness = false` in Cargo.toml, and this in its `main.rs`:
//!
//! ```text
//! #[macro_use(test)]
//! extern crate byway_tests;
//!
//! use byway_tests::harness::main;
//! ```

mod guest;
mod run;

use std::{
    env,
    process::ExitCode,
    sync::{Arc, Mutex},
    thread,
};

#[doc(hidden)]
pub use inventory;
use libtest_mimic::{Arguments, Trial};

pub use guest::{Guest, in_a_guest};
pub use run::{Run, at_once, in_turn};

/// Declares groups of scenarios. A scenario is a function that takes the group's fixture.
///
/// ```text
/// scenarios! {
///     on_a_node: in_turn(Scene::new) {
///         install::it_works,
///         upgrade::it_loses_nothing after [it_works],
///     }
/// }
/// ```
///
/// A group runs [`in_turn`], [`at_once`] or [`in_a_guest`]. `after` names the earlier scenarios that
/// must have passed on the same fixture. They run even if a filter leaves them out.
#[macro_export]
macro_rules! scenarios {
    (@alone $test:ident $is_ignored:literal) => {
        $crate::harness::inventory::submit!($crate::harness::Group {
            path: concat!(module_path!(), "::", stringify!($test)),
            scenarios: &[$crate::harness::Scenario { suffix: "", after: &[] }],
            is_ignored: $is_ignored,
            play: |run| $crate::harness::in_turn(run, || (), &[|()| $test()]),
        });
    };
    ($($group:ident: $manner:ident($($argument:expr),*) {
        $($($part:ident)::+ $(after [$($earlier:ident),+])?,)+
    })+) => {$(
        $crate::harness::inventory::submit!($crate::harness::Group {
            path: concat!(module_path!(), "::", stringify!($group)),
            scenarios: &[$($crate::harness::Scenario {
                suffix: concat!($("::", stringify!($part)),+),
                after: &[$($(stringify!($earlier)),+)?],
            }),+],
            is_ignored: false,
            play: |run| {
                $crate::harness::$manner(run, $($argument,)* &[$(|it| $($part)::+(it)),+])
            },
        });
    )+};
}

pub struct Group {
    /// Starts with the suite's name.
    pub path: &'static str,
    pub scenarios: &'static [Scenario],
    pub is_ignored: bool,
    pub play: fn(&Run),
}

pub struct Scenario {
    /// What its name adds to the group's.
    pub suffix: &'static str,
    pub after: &'static [&'static str],
}

inventory::collect!(Group);

impl Group {
    fn name(&self) -> &'static str {
        self.path.split_once("::").expect("a suite's name").1
    }

    fn name_of(&self, index: usize) -> String {
        format!("{}{}", self.name(), self.scenarios[index].suffix)
    }
}

pub fn main() -> ExitCode {
    if let Some(run) = guest::ordered_run() {
        return run
            .on_own_thread()
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let mut arguments = Arguments::from_args();
    let mut groups = Vec::from_iter(inventory::iter::<Group>);
    // The long ones start first, so that the short ones fill the gaps.
    groups.sort_by_key(|group| (usize::MAX - group.scenarios.len(), group.path));

    let (mut trials, mut runs) = (Vec::new(), Vec::new());
    for group in groups {
        let is_wanted = |index: &usize| {
            let trial =
                Trial::test(group.name_of(*index), || Ok(())).with_ignored_flag(group.is_ignored);
            !(arguments.list || arguments.is_filtered_out(&trial) || arguments.is_ignored(&trial))
        };
        let all = 0..group.scenarios.len();
        let run = Arc::new(Run::new(group, all.clone().filter(is_wanted).collect()));
        trials.extend(all.map(|index| {
            let run = Arc::clone(&run);
            Trial::test(group.name_of(index), move || Ok(run.verdict(index)?))
                .with_ignored_flag(group.is_ignored)
        }));
        runs.push(run);
    }

    let workers = (arguments.test_threads)
        .or_else(|| env::var("RUST_TEST_THREADS").ok()?.parse().ok())
        .unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from));
    // A trial only waits for its verdict. With a thread each, they are shown as they come.
    arguments.test_threads = Some(trials.len().max(2));
    let queue = Mutex::new(runs.iter().filter(|run| run.is_wanted()));
    let next = || queue.lock().expect("the queue").next();
    thread::scope(|scope| {
        for _ in 0..workers.max(1) {
            scope.spawn(|| std::iter::from_fn(next).for_each(|run| run.play()));
        }
        libtest_mimic::run(&arguments, trials).exit_code()
    })
}
