//! Getting each exit a key that no other node has, and giving back those that no device has.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    future,
    time::Duration,
};

use byway_config::problem::Problem;
use byway_core::{
    codes::{self, warning},
    exits::wireguard::{Demand, Demands, Holders, KeyId},
};
use byway_kube::{
    leases,
    leases::{Claim, Home, KeyLeases},
};
use rand::seq::IteratorRandom;
use tokio::{
    sync::{Notify, watch::Sender},
    time::{sleep, timeout},
};

/// One edit sets every node searching, so they spread out over this time.
const SPREAD: Duration = Duration::from_secs(2);
/// A node with no key looks again after this long, and then less and less often.
const FIRST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// A large pool makes a long list, so it is read more seldom.
const WAIT_PER_KEY: Duration = Duration::from_millis(100);
/// The most keys tried after one list, which may be stale.
const TRIES: usize = 4;
/// The most holders whose Node is looked up after one list.
const SUSPECTS: usize = 3;

/// What the controllers and the Lease manager share. They run on one thread.
#[derive(Default)]
pub struct SharedState {
    pub demands: Sender<Demands>,
    /// By exit: the keys that its device has, or may have. Noted before the kernel is told.
    pub in_kernel: RefCell<BTreeMap<String, BTreeSet<KeyId>>>,
    /// An exit with no verdict keeps the key that it has. An error says why it may have none.
    pub verdicts: RefCell<BTreeMap<String, Result<KeyId, Problem>>>,
    /// Why verdicts are late.
    pub api_error: RefCell<Option<String>>,
    pub has_answered: Notify,
    pub has_freed_key: Notify,
}

impl SharedState {
    fn granted(&self) -> BTreeMap<String, KeyId> {
        let verdicts = self.verdicts.borrow();
        let granted =
            (verdicts.iter()).filter_map(|(exit, it)| Some((exit.clone(), *it.as_ref().ok()?)));
        granted.collect()
    }

    fn decide(&self, exit: &str, verdict: Result<KeyId, Problem>) {
        self.verdicts.borrow_mut().insert(exit.to_owned(), verdict);
        self.has_answered.notify_one();
    }

    fn is_in_kernel(&self, key: KeyId) -> bool {
        let in_kernel = self.in_kernel.borrow();
        in_kernel.values().any(|keys| keys.contains(&key))
    }
}

/// Never returns. Asks nothing of the API server until there is a pool, or a key to give back.
pub async fn serve(shared: &SharedState, home: Option<&Home>) {
    let Some(home) = home else {
        return future::pending().await;
    };
    let mut demands = shared.demands.subscribe();
    loop {
        tokio::select! {
            _ = demands.wait_for(|it| !it.0.is_empty()) => {}
            () = shared.has_freed_key.notified() => {}
        }
        let own = Sender::new(None);
        let publish = |listed| match listed {
            Ok(holders) => drop(own.send_replace(Some(holders))),
            Err(why) if own.borrow().is_none() => drop(shared.api_error.replace(Some(why))),
            Err(_) => {}
        };
        let mut manager = LeaseManager {
            shared,
            home,
            leases: KeyLeases::new(home),
            wait: FIRST_WAIT,
        };
        tokio::select! {
            () = leases::follow_own(home, publish) => {}
            () = manager.run(&own) => {}
        }
    }
}

struct LeaseManager<'a> {
    shared: &'a SharedState,
    home: &'a Home,
    leases: KeyLeases<'a>,
    wait: Duration,
}

impl LeaseManager<'_> {
    /// Returns once this node neither wants a Lease nor has one.
    async fn run(&mut self, own: &Sender<Option<Holders>>) {
        let (mut own, mut demands) = (own.subscribe(), self.shared.demands.subscribe());
        let _ = own.wait_for(Option::is_some).await;
        self.shared.api_error.take();
        loop {
            let held = own.borrow_and_update().clone().unwrap_or_default();
            let wanted = demands.borrow_and_update().clone();
            let outcome = self.settle(&wanted, &held).await;
            self.shared.api_error.replace(outcome.clone().err());
            if outcome.is_err() {
                self.leases.back_off().await;
                continue;
            }
            self.leases.forget_failures();
            if wanted.0.is_empty() && held.is_empty() {
                return;
            }
            let wait = self.next_wait(&wanted);
            let news = async {
                tokio::select! {
                    _ = own.changed() => {}
                    _ = demands.changed() => {}
                    () = self.shared.has_freed_key.notified() => {}
                }
            };
            let _ = timeout(wait, news).await;
        }
    }

    fn next_wait(&mut self, wanted: &Demands) -> Duration {
        let granted = self.shared.granted();
        let unmet = wanted
            .0
            .iter()
            .filter(|(exit, _)| !granted.contains_key(*exit));
        let keys: usize = unmet.map(|(_, demand)| demand.offered.len()).sum();
        if keys == 0 {
            self.wait = FIRST_WAIT;
            return Duration::MAX;
        }
        let longest = LONGEST_WAIT + WAIT_PER_KEY * keys.try_into().unwrap_or(u32::MAX);
        let wait = rand::random_range(self.wait / 2..=self.wait);
        self.wait = longest.min(self.wait * 2);
        wait
    }

    async fn settle(&mut self, wanted: &Demands, own: &Holders) -> Result<(), String> {
        let has_choice =
            |exit: &String| wanted.0.get(exit).is_some_and(|it| !it.offered.is_empty());
        (self.shared.verdicts.borrow_mut()).retain(|exit, _| has_choice(exit));
        for (exit, demand) in wanted.0.iter().filter(|(exit, _)| has_choice(exit)) {
            let granted = self.shared.granted().remove(exit);
            if !granted.is_some_and(|key| demand.offered.contains(&key) && own.contains_key(&key)) {
                let verdict = self.find(exit, demand, wanted, own).await?;
                self.shared.decide(exit, verdict);
            }
        }
        for (key, holder) in own {
            // No controller can take the key up after this check, since it is not granted.
            if wanted.can_spare(*key, holder, &self.shared.granted())
                && !self.shared.is_in_kernel(*key)
            {
                self.leases.release(*key).await?;
            }
        }
        Ok(())
    }

    /// The outer error is the API server's, and decides nothing.
    async fn find(
        &mut self,
        exit: &str,
        demand: &Demand,
        wanted: &Demands,
        own: &Holders,
    ) -> Result<Result<KeyId, Problem>, String> {
        let node = &self.home.node_name;
        let message = format!("the cluster has no Node named {node} to hold a key");
        let no_node =
            warning(codes::NODE_NOT_FOUND, message).with_fix("give its name with --node-name");
        let granted = self.shared.granted();
        let current = granted.get(exit).copied().or(demand.in_use);
        // First, and whether or not it is still offered: a key that is another's must go at once.
        let doubted = current.filter(|key| demand.offered.contains(key) || !own.contains_key(key));
        let preferred = wanted.preferred(exit, own, &granted);
        let others = preferred.into_iter().filter(|key| Some(*key) != doubted);
        for key in doubted.into_iter().chain(others) {
            match self.leases.claim(key, exit, None).await? {
                Claim::Won if demand.offered.contains(&key) => return Ok(Ok(key)),
                Claim::NoNode => return Ok(Err(no_node)),
                Claim::Lost { to } if Some(key) == current => {
                    let message = format!("its key is now the node {to}'s");
                    (self.shared)
                        .decide(exit, Err(warning(codes::WIREGUARD_LEASE_FAILED, message)));
                }
                Claim::Won | Claim::Lost { .. } => {}
            }
        }

        sleep(rand::random_range(Duration::ZERO..SPREAD)).await;
        let all = self.leases.holders().await?;
        let free = wanted.free(exit, node, &all, &granted);
        let mut tries: Vec<_> = free
            .into_iter()
            .take(TRIES)
            .map(|key| (key, None))
            .collect();
        // The cluster deletes a Lease with its Node, unless it was told to leave dependants behind.
        let conflicts =
            (all.iter()).filter(|(key, it)| demand.offered.contains(key) && it.node != *node);
        let suspects = conflicts.sample(&mut rand::rng(), SUSPECTS);
        for (key, holder) in suspects {
            if tries.is_empty() && self.leases.uid_of_node(&holder.node).await?.is_none() {
                tries.push((*key, Some(holder)));
            }
        }
        for (key, vacated_by) in tries {
            match self.leases.claim(key, exit, vacated_by).await? {
                Claim::Won => return Ok(Ok(key)),
                Claim::NoNode => return Ok(Err(no_node)),
                Claim::Lost { .. } => {}
            }
        }
        let count = demand.offered.len();
        let message = format!("every key of its pool is taken ({count} in all)");
        let problem = warning(codes::WIREGUARD_POOL_EXHAUSTED, message);
        let fix = "add a wg-quick file with a new key to the Secret";
        Ok(Err(problem.with_fix(fix)))
    }
}
