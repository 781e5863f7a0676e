//! Carrying out core's plans for one node.

use byway_io::clock;

use super::notices::Notice;
use crate::{
    cluster::{Reading, Store},
    decisions,
    decisions::{Edit, Plan, Rules, Sighting, Step},
    tailscale_api::{Api, Failure},
};

/// Enough to look a device up, bind it, and replace or remove it.
const MAX_PLANS: usize = 4;

pub enum Setback {
    /// Another controller was first.
    Overtaken,
    Cluster(anyhow::Error),
    /// With what was being done.
    Tailscale(&'static str, Failure),
}

impl From<anyhow::Error> for Setback {
    fn from(error: anyhow::Error) -> Self {
        Self::Cluster(error)
    }
}

pub fn failing(action: &'static str) -> impl FnOnce(Failure) -> Setback {
    move |failure| Setback::Tailscale(action, failure)
}

pub struct Reconcile<'a, 'b> {
    pub rules: &'a Rules,
    pub store: &'a mut Store<'b>,
    pub api: &'a mut Api,
    pub seen: &'a mut Option<Sighting>,
    pub notices: &'a mut Vec<Notice>,
}

impl Reconcile<'_, '_> {
    /// False if there turns out to be nothing to do.
    pub async fn run(mut self, name: &str, has_pod: bool) -> Result<bool, Setback> {
        let mut reading = self.store.read(name, has_pod).await?;
        for done in 0..MAX_PLANS {
            let Reading { history, node, .. } = &reading;
            let (seen, now) = (self.seen.as_ref(), clock::unix_time());
            let Some(plan) = decisions::decide(self.rules, history, node, seen, now) else {
                return Ok(done > 0);
            };
            for step in plan.steps() {
                self.take(step, &mut reading).await?;
            }
            self.notices.extend(Notice::of_finished(name, &plan));
            if !matches!(plan, Plan::LookUp(_) | Plan::Bind { .. }) {
                break;
            }
        }
        Ok(true)
    }

    async fn take(&mut self, step: Step, reading: &mut Reading) -> Result<(), Setback> {
        let node = &reading.node;
        match step {
            Step::LookUp(id) => {
                let device = self.api.device(&id).await;
                let device = device.map_err(failing("look a device up"))?;
                let doubt = (device.as_ref()).and_then(|it| reading.history.doubt(&node.name, it));
                let notice = doubt.map(|doubt| Notice::of_stranger(&node.name, &id, doubt));
                self.notices.extend(notice);
                let (last, now) = (self.seen.as_ref(), clock::unix_time());
                *self.seen = Some(Sighting::new(self.rules, node, id, device, last, now));
            }
            Step::Store(edit) => self.store(&edit, reading).await?,
            Step::RevokeKey(id) => {
                (self.api.revoke_key(&id).await).map_err(failing("revoke a key"))?;
            }
            Step::DeleteDevice(id) => {
                (self.api.delete_device(&id).await).map_err(failing("delete a device"))?;
            }
            Step::CreateAndDeliver => {
                let created = self.api.create_key(self.rules, &node.name).await;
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
                *self.seen = None;
            }
        }
        Ok(())
    }

    async fn store(&mut self, edit: &Edit, reading: &mut Reading) -> Result<(), Setback> {
        let (rules, name) = (self.rules, &reading.node.name);
        let expected = reading.history.record(name);
        let stored = self.store.update(name, |history| {
            history.apply(rules, name, expected, edit, clock::unix_time())
        });
        reading.history = stored.await?.ok_or(Setback::Overtaken)?;
        Ok(())
    }
}
