//! The Tailscale key controller: a loop that reconciles each node for which there is a plan.

mod notices;

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use anyhow::Result;
use byway_api::text::plain;
use byway_io::clock;
use byway_kube::events::MAX_MESSAGE_BYTES;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use self::notices::{Error, Notice, failing};
use crate::{
    cluster::{Places, Snapshot, Store, Watched, follow},
    decisions::{
        Edit, Observation, Plan, Rules, Step, decide,
        rate_limit::{Retry, Throttle},
    },
    tailscale_api::{Api, FailureKind},
};

/// A round that finds nothing to do sends no request.
const ROUND: Duration = Duration::from_millis(250);
/// Enough to look a device up, bind it, and replace or remove it.
const MAX_PLANS: usize = 4;

/// Until SIGTERM or SIGINT. It may stop at any point: the next controller carries on from the history.
pub async fn run(rules: Rules, places: Places, api: Api) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let watched = RefCell::default();
    let mut controller = Controller {
        rules,
        watched: &watched,
        store: Store::new(&places),
        api,
        retry: Retry::default(),
        is_failing: false,
        is_locked_out: false,
        nodes: BTreeMap::new(),
        throttle: Throttle::default(),
        notices: Vec::new(),
    };
    let rounds = async {
        loop {
            controller.round().await;
            sleep(ROUND).await;
        }
    };
    tokio::select! {
        () = follow(&places, &watched) => {}
        () = rounds => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}

struct Controller<'a> {
    rules: Rules,
    watched: &'a RefCell<Watched>,
    store: Store<'a>,
    api: Api,
    /// Holds up every node, so that a large cluster asks a failing server no more than a small one.
    retry: Retry,
    /// Whether a failure has been told, and its end has not.
    is_failing: bool,
    is_locked_out: bool,
    nodes: BTreeMap<String, NodeState>,
    throttle: Throttle,
    /// Held until the plan has run, so that no Event delays it.
    notices: Vec<Notice>,
}

#[derive(Default)]
struct NodeState {
    seen: Option<Observation>,
    /// Outlasts the common wait, so that one node's failure does not keep the others from their turn.
    retry: Retry,
}

impl Controller<'_> {
    async fn round(&mut self) {
        let failures = self.watched.borrow().failures.clone();
        for (what, cause) in failures {
            if self.throttle.admit(what.to_owned(), clock::now()).is_some() {
                let message = format!("cannot follow the {what}: {cause}");
                let notice = Notice::general("ClusterFailed", message);
                self.publish(notice).await;
            }
        }
        if !self.retry.is_due(clock::now()) {
            return;
        }
        let login = self.api.log_in().await.map_err(failing("log in"));
        let was_locked_out = std::mem::replace(&mut self.is_locked_out, login.is_err());
        match login {
            Err(error) => return self.recover(None, error).await,
            Ok(()) if was_locked_out => self.succeed(),
            Ok(()) => {}
        }
        for name in self.due_nodes() {
            if !self.retry.is_due(clock::now()) {
                break;
            }
            self.reconcile(&name).await;
        }
    }

    fn due_nodes(&mut self) -> Vec<String> {
        let watched = self.watched.borrow();
        let Some((history, mut nodes)) = watched.known() else {
            return Vec::new();
        };
        let mut known = std::mem::take(&mut self.nodes);
        let (now, time) = (clock::now(), clock::unix_time());
        nodes.retain(|node| {
            let memory = known.remove(&node.name).unwrap_or_default();
            let is_due = memory.retry.is_due(now)
                && decide(&self.rules, history, node, memory.seen.as_ref(), time).is_some();
            self.nodes.insert(node.name.clone(), memory);
            is_due
        });
        nodes.sort_by_key(|node| history.queue_position(&node.name));
        nodes.into_iter().map(|node| node.name).collect()
    }

    async fn reconcile(&mut self, name: &str) {
        let mut seen = self.nodes.get(name).and_then(|it| it.seen.clone());
        let outcome = self.run_plans(name, &mut seen).await;
        let memory = self.nodes.entry(name.to_owned()).or_default();
        memory.seen = seen;
        match outcome {
            Ok(true) => {
                memory.retry = Retry::default();
                self.succeed();
            }
            // The watches are behind.
            Ok(false) => memory.retry.fail(self.rules.interval, None, clock::now()),
            Err(_) => {}
        }
        for notice in std::mem::take(&mut self.notices) {
            self.report(notice).await;
        }
        if let Err(error) = outcome {
            self.recover(Some(name), error).await;
        }
    }

    /// False if there turns out to be nothing to do.
    async fn run_plans(
        &mut self,
        name: &str,
        seen: &mut Option<Observation>,
    ) -> Result<bool, Error> {
        let has_pod = self.watched.borrow().pod(name).is_some();
        let mut snapshot = self.store.read(name, has_pod).await?;
        for done in 0..MAX_PLANS {
            let (Snapshot { history, node, .. }, now) = (&snapshot, clock::unix_time());
            let Some(plan) = decide(&self.rules, history, node, seen.as_ref(), now) else {
                return Ok(done > 0);
            };
            for step in plan.steps() {
                self.take(step, &mut snapshot, seen).await?;
            }
            self.notices.extend(Notice::of_finished(name, &plan));
            if !matches!(plan, Plan::LookUp(_) | Plan::Bind { .. }) {
                break;
            }
        }
        Ok(true)
    }

    async fn take(
        &mut self,
        step: Step,
        snapshot: &mut Snapshot,
        seen: &mut Option<Observation>,
    ) -> Result<(), Error> {
        let node = &snapshot.node;
        match step {
            Step::LookUp(id) => {
                let device = self.api.device(&id).await;
                let device = device.map_err(failing("look a device up"))?;
                let mismatch =
                    (device.as_ref()).and_then(|it| snapshot.history.mismatch(&node.name, it));
                let notice =
                    mismatch.map(|mismatch| Notice::of_foreign_device(&node.name, &id, mismatch));
                self.notices.extend(notice);
                let (last, now) = (seen.as_ref(), clock::unix_time());
                *seen = Some(Observation::new(&self.rules, node, id, device, last, now));
            }
            Step::Store(edit) => self.store(&edit, snapshot).await?,
            Step::RevokeKey(id) => {
                (self.api.revoke_key(&id).await).map_err(failing("revoke a key"))?;
            }
            Step::DeleteDevice(id) => {
                (self.api.delete_device(&id).await).map_err(failing("delete a device"))?;
            }
            Step::CreateAndDeliver => {
                let created = self.api.create_key(&self.rules, &node.name).await;
                let (grant, key) = created.map_err(failing("create a key"))?;
                let id = grant.id.clone();
                let stored = self.store(&Edit::Deliver(grant, key), snapshot).await;
                if stored.is_err() {
                    // If this fails too, the key is known to nobody, and expires.
                    let _ = self.api.revoke_key(&id).await;
                }
                stored?;
            }
            Step::DeleteState => self.store.delete_state(&node.name).await?,
            Step::WithdrawMarker => {
                if !self.store.withdraw_marker(snapshot).await? {
                    return Err(Error::Overtaken);
                }
                *seen = None;
            }
        }
        Ok(())
    }

    async fn store(&mut self, edit: &Edit, snapshot: &mut Snapshot) -> Result<(), Error> {
        let (rules, name) = (&self.rules, &snapshot.node.name);
        let expected = snapshot.history.record(name);
        let stored = self.store.update(name, |history| {
            history.apply(rules, name, expected, edit, clock::unix_time())
        });
        snapshot.history = stored.await?.ok_or(Error::Overtaken)?;
        Ok(())
    }

    fn succeed(&mut self) {
        self.retry = Retry::default();
        if std::mem::take(&mut self.is_failing) {
            tracing::info!("requests succeed again");
        }
    }

    async fn recover(&mut self, node: Option<&str>, error: Error) {
        let Some(notice) = Notice::of_error(node, &error) else {
            return;
        };
        let (interval, now) = (self.rules.interval, clock::now());
        let (longest, asked) = match error {
            Error::Tailscale(_, failure) if failure.kind != FailureKind::Refused => {
                (interval * 2, failure.retry_after)
            }
            // It may concern only this node.
            _ => (interval / 10, None),
        };
        self.retry.fail(longest, asked, now);
        if let Some(memory) = node.and_then(|name| self.nodes.get_mut(name)) {
            memory.retry.fail(interval * 4, None, now);
        }
        self.is_failing |= self.report(notice).await;
    }

    /// False if it is held back as a repeat.
    async fn report(&mut self, mut notice: Notice) -> bool {
        // What was done is told each time. Only trouble repeats itself.
        let action = (!notice.is_warning).then_some(&notice.message);
        let topic = format!("{} {:?} {action:?}", notice.reason, notice.node);
        match self.throttle.admit(topic, clock::now()) {
            None => {
                tracing::debug!("{}", plain(&notice.message));
                return false;
            }
            Some(0) => {}
            Some(times) => notice.message += &format!(" (and {times} times since the last report)"),
        }
        self.publish(notice).await;
        true
    }

    async fn publish(&mut self, notice: Notice) {
        let mut message = plain(&notice.message);
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        if notice.is_warning {
            tracing::warn!("{message}");
        } else {
            tracing::info!("{message}");
        }
        let pod = (notice.node).and_then(|node| self.watched.borrow().pod(&node));
        let posted =
            (self.store).post_event(pod.as_ref(), notice.is_warning, notice.reason, &message);
        if let Err(error) = posted.await
            && self.throttle.admit("Events".into(), clock::now()).is_some()
        {
            tracing::warn!("cannot make an Event: {}", plain(&format!("{error:#}")));
        }
    }
}
