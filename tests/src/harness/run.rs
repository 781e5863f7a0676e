//! One group's scenarios: which to run on each fixture, and what became of them.

use std::{
    any::Any,
    cell::Cell,
    collections::BTreeSet,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::OnceLock,
    thread,
};

use super::Group;

type Verdict = Result<(), String>;

pub struct Run {
    pub(super) group: &'static Group,
    pub(super) wanted: Vec<usize>,
    /// For each scenario, all that must pass before it.
    prerequisites: Vec<BTreeSet<usize>>,
    verdicts: Vec<OnceLock<Verdict>>,
}

/// Runs the scenarios in their order on one fixture. A failure may have left that in any state, so
/// the rest get a new one.
pub fn in_turn<F>(run: &Run, build: impl Fn() -> F, bodies: &[fn(&mut F)]) {
    run.attempt_until_done(|order, advance| attempt(&build, bodies, order, advance));
}

/// Runs each scenario on a thread of its own, for those that mostly wait and cannot disturb each other.
pub fn at_once<F: Sync>(run: &Run, build: impl Fn() -> F, bodies: &[fn(&F)]) {
    assert!(
        run.prerequisites.iter().all(BTreeSet::is_empty),
        "scenarios that run at once cannot come `after` another"
    );
    let fixture = &build();
    thread::scope(|scope| {
        for &index in &run.wanted {
            let judge = move || run.judge(index, caught(|| bodies[index](fixture)));
            let thread = thread::Builder::new().name(run.group.name_of(index));
            thread.spawn_scoped(scope, judge).expect("a thread");
        }
    });
}

/// The fixture is dropped in the panic, which is when its parts print their logs.
pub(super) fn attempt<F>(
    build: impl Fn() -> F,
    bodies: &[fn(&mut F)],
    order: &[usize],
    advance: &dyn Fn(),
) {
    let mut fixture = build();
    advance();
    for &index in order {
        bodies[index](&mut fixture);
        advance();
    }
}

impl Run {
    pub(super) fn new(group: &'static Group, wanted: Vec<usize>) -> Self {
        let mut prerequisites: Vec<BTreeSet<usize>> = Vec::new();
        for (index, scenario) in group.scenarios.iter().enumerate() {
            let mut all = BTreeSet::new();
            for name in scenario.after {
                let mut earlier = group.scenarios[..index].iter();
                let found = earlier.position(|it| it.suffix.ends_with(&format!("::{name}")));
                let found = found
                    .unwrap_or_else(|| panic!("no {name} comes before {}", group.name_of(index)));
                all.extend(prerequisites[found].iter().chain([&found]));
            }
            prerequisites.push(all);
        }
        Self {
            group,
            wanted,
            verdicts: vec![OnceLock::new(); prerequisites.len()],
            prerequisites,
        }
    }

    pub(super) fn is_wanted(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// Waits for it.
    pub(super) fn verdict(&self, index: usize) -> Verdict {
        self.verdicts[index].wait().clone()
    }

    /// Leaves every scenario with a verdict.
    pub(super) fn play(&self) {
        let why = self.on_own_thread().err();
        let why = why.unwrap_or_else(|| "it was left out".to_owned());
        for index in 0..self.verdicts.len() {
            self.judge(index, Err(format!("not run: {why}")));
        }
    }

    /// The lab knows a test by its thread's name.
    pub(super) fn on_own_thread(&self) -> Verdict {
        let thread = thread::Builder::new().name(self.group.name().to_owned());
        thread::scope(|scope| {
            let playing = thread.spawn_scoped(scope, || (self.group.play)(self));
            playing
                .map_err(|error| error.to_string())?
                .join()
                .map_err(message)
        })
    }

    /// The first verdict stands.
    fn judge(&self, index: usize, verdict: Verdict) {
        let _ = self.verdicts[index].set(verdict);
    }

    /// `attempt` builds a fixture and runs the given scenarios, until one panics. It calls its second
    /// argument once the fixture stands, and again after each scenario.
    pub(super) fn attempt_until_done(&self, attempt: impl Fn(&[usize], &dyn Fn())) {
        loop {
            let order = self.still_to_run();
            let Some(&last) = order.last() else { return };
            let advances = Cell::new(0_usize);
            let advance = || {
                // The last one also answers for taking the fixture down.
                let passed = advances.replace(advances.get() + 1).checked_sub(1);
                if let Some(position) = passed.filter(|it| it + 1 < order.len()) {
                    self.judge(order[position], Ok(()));
                }
            };
            let outcome = caught(|| {
                attempt(&order, &advance);
                assert_eq!(advances.get(), order.len() + 1, "the run ended early");
            });
            match (outcome, advances.get().checked_sub(1)) {
                (Ok(()), _) => self.judge(last, Ok(())),
                (Err(why), Some(position)) => self.fail(*order.get(position).unwrap_or(&last), why),
                (Err(why), None) => {
                    for index in order {
                        self.judge(index, Err(format!("not run: its fixture failed: {why}")));
                    }
                }
            }
        }
    }

    fn still_to_run(&self) -> Vec<usize> {
        let open = self.wanted.iter();
        let open = open.filter(|index| self.verdicts[**index].get().is_none());
        let all = open.flat_map(|index| self.prerequisites[*index].iter().chain([index]));
        Vec::from_iter(all.copied().collect::<BTreeSet<_>>())
    }

    fn fail(&self, failed: usize, why: String) {
        let name = self.group.name_of(failed);
        for (index, prerequisites) in self.prerequisites.iter().enumerate() {
            if prerequisites.contains(&failed) {
                let why = why.lines().next().unwrap_or_default();
                self.judge(index, Err(format!("not run: {name} failed: {why}")));
            }
        }
        self.judge(failed, Err(why));
    }
}

fn caught(job: impl FnOnce()) -> Verdict {
    catch_unwind(AssertUnwindSafe(job)).map_err(message)
}

fn message(panic: Box<dyn Any + Send>) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
    text.unwrap_or("a panic").to_owned()
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::harness::Scenario;

    const fn scenario(suffix: &'static str, after: &'static [&'static str]) -> Scenario {
        Scenario { suffix, after }
    }

    static GROUP: Group = Group {
        is_ignored: false,
        path: "suite::group",
        scenarios: &[
            scenario("::a", &[]),
            scenario("::b", &["a"]),
            scenario("::c", &["b"]),
            scenario("::d", &["a"]),
        ],
        play: |_| panic!("no fixture"),
    };

    /// Gives the attempts, and the verdicts of `wanted`. An attempt panics in place of the advance
    /// for which `fails(order, advances so far)` holds, or after the last.
    fn play(
        wanted: &[usize],
        fails: fn(&[usize], usize) -> bool,
    ) -> (Vec<Vec<usize>>, Vec<String>) {
        let (run, attempts) = (Run::new(&GROUP, wanted.to_vec()), RefCell::new(Vec::new()));
        run.attempt_until_done(|order, advance| {
            attempts.borrow_mut().push(order.to_vec());
            for count in 0..=order.len() {
                assert!(!fails(order, count), "broken");
                advance();
            }
            assert!(!fails(order, order.len() + 1), "broken");
        });
        let verdict = |index: &usize| run.verdicts[*index].get().cloned().expect("a verdict");
        let shown = |index| verdict(index).err().unwrap_or_else(|| "ok".to_owned());
        (attempts.take(), wanted.iter().map(shown).collect())
    }

    #[test]
    fn scenarios_that_pass_share_one_fixture() {
        let (attempts, verdicts) = play(&[0, 1, 2, 3], |_, _| false);
        assert_eq!(attempts, [[0, 1, 2, 3]]);
        assert_eq!(verdicts, ["ok"; 4]);
    }

    #[test]
    fn a_scenario_alone_brings_only_what_it_comes_after() {
        assert_eq!(play(&[2], |_, _| false).0, [[0, 1, 2]]);
        assert_eq!(play(&[3], |_, _| false).0, [[0, 3]]);
    }

    #[test]
    fn a_failure_stops_only_what_comes_after_it() {
        let b_fails = |order: &[usize], count| count == 2 && order[1] == 1;
        let (attempts, verdicts) = play(&[0, 1, 2, 3], b_fails);
        assert_eq!(attempts, [vec![0, 1, 2, 3], vec![0, 3]]);
        let skipped = "not run: group::b failed: broken";
        assert_eq!(verdicts, ["ok", "broken", skipped, "ok"]);
        assert_eq!(play(&[2], b_fails).1, [skipped]);
    }

    #[test]
    fn a_prerequisite_that_fails_only_the_second_time_is_not_tried_for_ever() {
        let (_, verdicts) = play(&[0, 1, 3], |order, count| count + 1 == order.len());
        assert_eq!(
            verdicts,
            ["ok", "broken", "not run: group::a failed: broken"]
        );
    }

    #[test]
    fn a_fixture_that_cannot_be_built_or_dropped_is_a_failure() {
        let (attempts, verdicts) = play(&[0, 3], |_, count| count == 0);
        assert_eq!(attempts.len(), 1);
        assert_eq!(verdicts, ["not run: its fixture failed: broken"; 2]);
        assert_eq!(play(&[0, 3], |_, count| count == 3).1, ["ok", "broken"]);
    }

    #[test]
    fn what_never_ran_has_not_passed() {
        let run = Run::new(&GROUP, vec![0]);
        run.attempt_until_done(|_, advance| advance());
        assert!(run.verdict(0).is_err());
        let run = Run::new(&GROUP, vec![0]);
        run.play();
        assert_eq!(run.verdict(0), Err("not run: no fixture".to_owned()));
    }
}
