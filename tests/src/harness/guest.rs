//! Scenarios on another kernel. The guest runs this program again, and marks its progress on the console.

use std::{env, process::Command};

use super::{Group, Run, run::attempt};
use crate::vm::{self, Kernel, Tap};

/// The group's path, and then the scenarios' numbers.
const ORDER: &str = "BYWAY_SCENARIOS";
const ADVANCE_MARK: &str = "guest scenarios advance";

/// A guest that has yet to boot.
pub struct Guest<'a> {
    order: String,
    advance: &'a dyn Fn(),
}

/// As [`in_turn`](super::in_turn), with `build` and the scenarios in a guest. `boot` prepares what
/// the guest needs outside, and calls [`Guest::boot`]. After a failure, the rest get a new guest.
pub fn in_a_guest<F>(run: &Run, boot: fn(Guest), build: impl Fn() -> F, bodies: &[fn(&mut F)]) {
    if vm::is_guest() {
        return attempt(build, bodies, &run.wanted, &|| println!("{ADVANCE_MARK}"));
    }
    run.attempt_until_done(|order, advance| {
        let numbers: String = order.iter().map(|index| format!(" {index}")).collect();
        let order = format!("{}{numbers}", run.group.path);
        boot(Guest { order, advance });
    });
}

impl Guest<'_> {
    /// Returns when the guest has ended.
    pub fn boot(self, kernel: Kernel, tap: &Tap, variables: &[(&str, &str)]) {
        let mut again = Command::new(env::current_exe().expect("the test program's path"));
        again.env(ORDER, self.order).envs(variables.iter().copied());
        let watch = |line: &str| {
            if line.contains(ADVANCE_MARK) {
                (self.advance)();
            }
        };
        let outcome = vm::boot(kernel, &again, Some(tap), vm::TEST_LIMIT, watch);
        let outcome = outcome.expect("cannot run the guest");
        let console = outcome.console.replace(&format!("{ADVANCE_MARK}\n"), "");
        assert!(outcome.exit_code == 0, "failed on {kernel:?}\n{console}");
    }
}

/// In a guest, what its host asked for.
pub(super) fn ordered_run() -> Option<Run> {
    let order = env::var(ORDER).ok().filter(|_| vm::is_guest())?;
    let mut words = order.split(' ');
    let path = words.next()?;
    let mut groups = inventory::iter::<Group>.into_iter();
    let group = groups.find(|group| group.path == path).expect(path);
    let numbers = words.map(|word| word.parse().expect("a number"));
    Some(Run::new(group, numbers.collect()))
}
