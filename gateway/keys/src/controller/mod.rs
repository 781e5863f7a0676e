//! The Tailscale key controller: a loop that visits each node for which core has a plan.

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

use self::notices::{Notice, Setback, failing};
use crate::{
    cluster::{Places, Reading, Store, Watched, follow},
    decisions::{
        Edit, Plan, Rules, Sighting, Step, decide,
        pace::{Repeats, Retry},
    },
    tailscale_api::{Api, Trouble},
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
        repeats: Repeats::default(),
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
    nodes: BTreeMap<String, Memory>,
    repeats: Repeats,
    /// Held until the plan has run, so that no Event delays it.
    notices: Vec<Notice>,
}

#[derive(Default)]
struct Memory {
    seen: Option<Sighting>,
    /// Outlasts the common wait, so that one node's failure does not keep the others from their turn.
    retry: Retry,
}

impl Controller<'_> {
    async fn round(&mut self) {
        let troubles = self.watched.borrow().troubles.clone();
        for (what, cause) in troubles {
            if self.repeats.admit(what.to_owned(), clock::now()).is_some() {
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
            Err(setback) => return self.recover(None, setback).await,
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
        nodes.sort_by_key(|node| history.place_in_line(&node.name));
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
            self.tell(notice).await;
        }
        if let Err(setback) = outcome {
            self.recover(Some(name), setback).await;
        }
    }

    /// False if there turns out to be nothing to do.
    async fn run_plans(
        &mut self,
        name: &str,
        seen: &mut Option<Sighting>,
    ) -> Result<bool, Setback> {
        let has_pod = self.watched.borrow().pod(name).is_some();
        let mut reading = self.store.read(name, has_pod).await?;
        for done in 0..MAX_PLANS {
            let (Reading { history, node, .. }, now) = (&reading, clock::unix_time());
            let Some(plan) = decide(&self.rules, history, node, seen.as_ref(), now) else {
                return Ok(done > 0);
            };
            for step in plan.steps() {
                self.take(step, &mut reading, seen).await?;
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
        reading: &mut Reading,
        seen: &mut Option<Sighting>,
    ) -> Result<(), Setback> {
        let node = &reading.node;
        match step {
            Step::LookUp(id) => {
                let device = self.api.device(&id).await;
                let device = device.map_err(failing("look a device up"))?;
                let doubt = (device.as_ref()).and_then(|it| reading.history.doubt(&node.name, it));
                let notice = doubt.map(|doubt| Notice::of_stranger(&node.name, &id, doubt));
                self.notices.extend(notice);
                let (last, now) = (seen.as_ref(), clock::unix_time());
                *seen = Some(Sighting::new(&self.rules, node, id, device, last, now));
            }
            Step::Store(edit) => self.store(&edit, reading).await?,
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
                let stored = self.store(&Edit::Deliver(grant, key), reading).await;
                if stored.is_err() {
                    // If this fails too, the key is known to nobody, and expires.
                    let _ = self.api.revoke_key(&id).await;
                }
                stored?;
            }
            Step::DeleteState => self.store.delete_state(&node.name).await?,
            Step::WithdrawMarker => {
                if !self.store.withdraw_marker(reading).await? {
                    return Err(Setback::Overtaken);
                }
                *seen = None;
            }
        }
        Ok(())
    }

    async fn store(&mut self, edit: &Edit, reading: &mut Reading) -> Result<(), Setback> {
        let (rules, name) = (&self.rules, &reading.node.name);
        let expected = reading.history.record(name);
        let stored = self.store.update(name, |history| {
            history.apply(rules, name, expected, edit, clock::unix_time())
        });
        reading.history = stored.await?.ok_or(Setback::Overtaken)?;
        Ok(())
    }

    fn succeed(&mut self) {
        self.retry = Retry::default();
        if std::mem::take(&mut self.is_failing) {
            tracing::info!("requests succeed again");
        }
    }

    async fn recover(&mut self, node: Option<&str>, setback: Setback) {
        let Some(notice) = Notice::of_setback(node, &setback) else {
            return;
        };
        let (interval, now) = (self.rules.interval, clock::now());
        let (longest, asked) = match setback {
            Setback::Tailscale(_, failure) if failure.trouble != Trouble::Refused => {
                (interval * 2, failure.retry_after)
            }
            // It may concern only this node.
            _ => (interval / 10, None),
        };
        self.retry.fail(longest, asked, now);
        if let Some(memory) = node.and_then(|name| self.nodes.get_mut(name)) {
            memory.retry.fail(interval * 4, None, now);
        }
        self.is_failing |= self.tell(notice).await;
    }

    /// False if it is held back as a repeat.
    async fn tell(&mut self, mut notice: Notice) -> bool {
        // What was done is told each time. Only trouble repeats itself.
        let deed = (!notice.is_warning).then_some(&notice.message);
        let topic = format!("{} {:?} {deed:?}", notice.reason, notice.node);
        match self.repeats.admit(topic, clock::now()) {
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
            && self.repeats.admit("Events".into(), clock::now()).is_some()
        {
            tracing::warn!("cannot make an Event: {}", plain(&format!("{error:#}")));
        }
    }
}
