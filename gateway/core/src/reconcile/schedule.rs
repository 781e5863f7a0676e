//! The loop's steps, their order, and which of them wait for which.

use std::collections::{BTreeMap, BTreeSet};

/// A step can make an earlier one due again. Past this many runs it waits for the next tick, so that
/// a node that keeps undoing a change cannot hold the loop.
const MOST_RUNS_PER_PASS: u8 = 8;

macro_rules! steps {
    ($($(#[$doc:meta])* $step:ident: needs [$($need:ident),*] then [$($next:ident),*],)*) => {
        /// In the order in which they run.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Step {
            $($(#[$doc])* $step,)*
        }

        impl Step {
            /// It waits for as long as one of these is due.
            fn needs(self) -> &'static [Self] {
                match self {
                    $(Self::$step => &[$(Self::$need),*],)*
                }
            }

            /// These are due whenever it has run.
            fn followers(self) -> &'static [Self] {
                match self {
                    $(Self::$step => &[$(Self::$next),*],)*
                }
            }
        }
    };
}

steps! {
    Load: needs [] then [],
    /// Lets go of the routes that an edit removed, once the edit's own names are resolved.
    Settle: needs [Load] then [Compile, StoreNames, CountRevision],
    WatchExits: needs [Load] then [],
    WatchNamespaces: needs [Load] then [],
    ReadResolvers: needs [] then [],
    ReadNetwork: needs [] then [ProvideRelay, ProvideGateways, AssignRoles],
    ProvideGateways: needs [Load, ReadNetwork] then [],
    ProvideRelay: needs [Load, ReadNetwork] then [],
    AssignRoles: needs [Load] then [ReadAddresses, Judge, Hook, NameTailscale, RetireRelay, RetireGateways, ReadFirewall],
    ReadAddresses: needs [AssignRoles] then [],
    /// An earlier agent's tables may know routes, addresses and pods that this one has yet to learn.
    CatchUp: needs [Load, AssignRoles] then [],
    AdmitQueries: needs [CatchUp] then [WriteAnswers],
    /// Its effect tells the relay of each route before the kernel can hand it a connection.
    Compile: needs [CatchUp] then [Judge, ReadFirewall, RouteFallback, StoreNames, WatchClusterDns],
    /// Puts names' changed addresses into the plan, at a cost that follows the change.
    UpdateNames: needs [CatchUp, Compile] then [WriteAnswers],
    CountRoutes: needs [CatchUp] then [],
    WatchClusterDns: needs [CatchUp] then [],
    ReadCilium: needs [CatchUp] then [],
    /// Before the tables let an address's next pod in.
    DeleteConntrack: needs [CatchUp] then [],
    /// Which exits are up and which pod is which. The explicit proxy learns it before the kernel does.
    Judge: needs [CatchUp, Compile] then [WriteTables, InformGateways, StoreIdentities, StoreHealth, Report],
    WriteTables: needs [CatchUp, Compile, UpdateNames, Judge] then [WriteAnswers],
    /// The last of what new programs need before they replace an earlier agent's.
    TakeOver: needs [CatchUp, WriteTables] then [],
    RestorePins: needs [TakeOver] then [],
    CheckHooks: needs [TakeOver] then [],
    Hook: needs [TakeOver] then [],
    Publish: needs [Hook] then [Report],
    /// After the hooks: a DNS pod that got our query before its hook would have its own answered by us.
    StartLookups: needs [Load, AssignRoles] then [],
    Revalidate: needs [Publish, Compile, UpdateNames, Judge, WriteTables] then [],
    EndEarlyConnections: needs [Publish, Compile, UpdateNames, Judge, WriteTables] then [],
    /// The resets of the last proxy's flows go by its device.
    RetireRelay: needs [Publish, WriteTables, Revalidate] then [],
    RetireGateways: needs [Publish, WriteTables, Revalidate] then [],
    /// A gateway says that it is ready only once its hooks and tables are.
    InformGateways: needs [Publish, AssignRoles, Judge, WriteTables, Hook] then [],
    NameTailscale: needs [Publish, ReadNetwork] then [],
    ReadFirewall: needs [Publish] then [],
    LoosenRpFilter: needs [Publish] then [],
    RouteFallback: needs [Publish, WriteTables] then [],
    RemoveFallback: needs [Publish, WriteTables] then [],
    TidyRules: needs [Publish, WriteTables] then [],
    CheckRelayInput: needs [Publish] then [],
    Sweep: needs [Publish] then [],
    ExpireNames: needs [Publish] then [],
    /// Before a pod hears of an address, though a full directory does not stop names from resolving.
    StoreNames: needs [Publish] then [],
    /// A pod must not hear of an address that the node cannot route yet.
    WriteAnswers: needs [Publish, Compile, UpdateNames, Judge, WriteTables, RouteFallback] then [Respond],
    Respond: needs [WriteAnswers] then [],
    /// While the agent cannot answer, the kernel does better by its own answers.
    Heartbeat: needs [Publish, WriteTables, RouteFallback, WriteAnswers] then [],
    StoreConfiguration: needs [Publish, WriteTables] then [],
    StoreIdentities: needs [Publish] then [],
    StoreCluster: needs [Publish] then [],
    StoreHealth: needs [Publish] then [],
    StoreBounds: needs [Publish] then [],
    CountRevision: needs [Settle, Publish, WriteTables, Revalidate, WriteAnswers] then [Report],
    /// Linting many routes takes a while, so the kernel is served first.
    Announce: needs [Load] then [],
    Report: needs [] then [],
    StoreReport: needs [] then [],
}

#[derive(Default)]
pub struct Schedule {
    due: BTreeSet<Step>,
    /// Due, but not tried again before the next tick or the next change that bears on them.
    resting: BTreeSet<Step>,
    runs: BTreeMap<Step, u8>,
    /// Each stays until its step succeeds.
    pub failures: BTreeMap<Step, String>,
}

impl Schedule {
    pub fn mark(&mut self, steps: &[Step]) {
        for step in steps {
            self.due.insert(*step);
            self.resting.remove(step);
        }
    }

    pub fn mark_if(&mut self, condition: bool, steps: &[Step]) {
        if condition {
            self.mark(steps);
        }
    }

    pub fn is_failing(&self, step: Step) -> bool {
        self.failures.contains_key(&step)
    }

    pub fn is_due(&self, step: Step) -> bool {
        self.due.contains(&step)
    }

    /// Takes the first due step that waits for no other and `is_ready`. `None` ends the pass.
    pub fn next(&mut self, is_ready: impl Fn(Step) -> bool) -> Option<Step> {
        let can_run = |step: &Step| {
            !self.resting.contains(step)
                && self.runs.get(step) < Some(&MOST_RUNS_PER_PASS)
                && !step.needs().iter().any(|need| self.is_due(*need))
                && is_ready(*step)
        };
        let Some(step) = self.due.iter().copied().find(can_run) else {
            self.runs.clear();
            return None;
        };
        *self.runs.entry(step).or_default() += 1;
        self.due.remove(&step);
        Some(step)
    }

    pub fn succeed(&mut self, step: Step) {
        self.mark(step.followers());
        let had_failed = self.failures.remove(&step).is_some();
        self.mark_if(had_failed, &[Step::Report]);
    }

    pub fn fail(&mut self, step: Step, why: String) {
        let is_news = self.failures.insert(step, why.clone()) != Some(why);
        self.mark_if(is_news, &[Step::Report]);
        self.due.insert(step);
        self.resting.insert(step);
    }

    pub fn retry_failed(&mut self) {
        self.resting.clear();
    }
}
