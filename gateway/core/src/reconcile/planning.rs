//! The plan in the loop: compiled anew after an edit, and otherwise only updated.

use std::{collections::BTreeSet, mem::replace, sync::Arc};

use ipnet::IpNet;

use super::{
    configuration::Configuration,
    naming::{Changed, Naming},
};
use crate::policy::plan::{Inputs, Plan};

#[derive(Default)]
pub struct Planning {
    pub plan: Arc<Plan>,
    /// False if the routes, or anything else that an update cannot follow, have changed.
    pub is_current: bool,
    cluster: Vec<IpNet>,
    protected: BTreeSet<IpNet>,
    /// Both of those.
    pub never_captured: BTreeSet<IpNet>,
    /// The prefixes that the tables have yet to follow. `None` for all.
    unwritten: Option<BTreeSet<IpNet>>,
    pub may_end_flows: bool,
    /// Whether some query is answered by byway.
    pub answers_names: bool,
}

impl Planning {
    /// Returns whether `protected` has changed.
    pub fn set_bounds(&mut self, cluster: Vec<IpNet>, protected: BTreeSet<IpNet>) -> bool {
        self.never_captured = protected.iter().chain(&cluster).copied().collect();
        self.is_current &= replace(&mut self.cluster, cluster) == self.cluster;
        replace(&mut self.protected, protected) != self.protected
    }

    /// Gives the prefixes that have changed, or `None` if it has compiled the plan anew.
    pub fn follow(
        &mut self,
        configuration: &Configuration,
        naming: &Naming,
        changed: &Changed,
        has_new_bounds: bool,
    ) -> Option<BTreeSet<IpNet>> {
        let inputs = Inputs {
            index: &configuration.index(&naming.scope),
            names: &naming.names,
            leases: &naming.leases,
            cluster: &self.cluster,
            protected: &self.protected,
        };
        let update = || {
            Arc::make_mut(&mut self.plan).update(
                &inputs,
                &changed.names,
                &changed.leases,
                has_new_bounds,
            )
        };
        let Some(patch) = replace(&mut self.is_current, true).then(update).flatten() else {
            self.plan = Arc::new(Plan::compile(&inputs));
            (self.unwritten, self.answers_names) = (None, self.plan.answers_names());
            return None;
        };
        self.may_end_flows |= patch.may_end_flows || (has_new_bounds && !patch.prefixes.is_empty());
        if let Some(unwritten) = &mut self.unwritten {
            unwritten.extend(&patch.prefixes);
        }
        Some(patch.prefixes)
    }

    pub fn take_unwritten(&mut self) -> Option<BTreeSet<IpNet>> {
        self.unwritten.replace(BTreeSet::new())
    }
}
