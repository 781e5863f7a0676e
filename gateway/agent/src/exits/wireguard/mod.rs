//! `wireguard:` exits. Their devices outlive the agent, so each round starts from what the kernel has.
//!
//! They do not share the probes' thread, since a netlink request waits for a lock of the whole node.

mod claims;
mod controller;
mod endpoints;
mod kernel;
mod peers;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use anyhow::Result;
use byway_config::{Exit, ExitKind};
use byway_core::exits::{
    CheckResult, Health, HealthCheck,
    wireguard::{Demands, KeyId},
};
use byway_core::reconcile::update;
use byway_datapath::net::{Netlink, WireGuardLinks};
use byway_io::runtime::Thread;
use byway_kube::leases::Home;
use tokio::time::{Instant, sleep};

use self::{claims::SharedState, controller::Controller, endpoints::NodeResolver, kernel::Kernel};
use super::Context;
use crate::sources::secrets::Secrets;

const ROUND: Duration = Duration::from_secs(1);
/// For a while after any change, since a key, an address or a handshake is then about to come.
const QUICK_ROUND: Duration = Duration::from_millis(100);
const QUICK_FOR: Duration = Duration::from_secs(1);

pub struct Settings {
    /// `None` with no cluster.
    pub home: Option<Home>,
    /// From `--resolver`.
    pub resolver: Option<SocketAddr>,
}

struct Tools {
    links: WireGuardLinks,
    kernel: Kernel,
    secrets: Secrets,
    resolver: NodeResolver,
    shared: SharedState,
}

impl Tools {
    fn note_in_kernel(&self, exit: &str, keys: BTreeSet<KeyId>) {
        let mut in_kernel = self.shared.in_kernel.borrow_mut();
        let before = in_kernel.insert(exit.to_owned(), keys.clone());
        let is_granted = |key| self.shared.verdicts.borrow().get(exit) == Some(&Ok(key));
        if (before.unwrap_or_default().difference(&keys)).any(|key| !is_granted(*key)) {
            self.shared.has_freed_key.notify_one();
        }
    }
}

/// `earlier` is what the last agent knew.
pub fn spawn(context: Context, settings: Settings, earlier: Health) -> Result<()> {
    let runtime = Thread::Sources.handle()?;
    // The connections' tasks belong to that runtime.
    let entered = runtime.enter();
    let tools = Tools {
        links: WireGuardLinks(Netlink::connect()?),
        kernel: Kernel::connect()?,
        secrets: context.secrets.clone(),
        resolver: NodeResolver {
            chosen: settings.resolver,
            own_sockets: context.own_sockets.clone(),
        },
        shared: SharedState::default(),
    };
    drop(entered);
    Ok(Thread::Sources.run(async move || {
        tokio::select! {
            () = keep_all(&context, &tools, &earlier) => {}
            () = claims::serve(&tools.shared, settings.home.as_ref()) => {}
        }
    })?)
}

async fn keep_all(context: &Context, tools: &Tools, earlier: &Health) {
    let mut exits = context.exits.clone();
    if exits.wait_for(Option::is_some).await.is_err() {
        return;
    }
    let mut controllers = BTreeMap::new();
    let mut reported: BTreeMap<String, CheckResult> = BTreeMap::new();
    let (mut is_edited, mut swept_for, mut changed_at) = (true, None, Instant::now());
    loop {
        if std::mem::take(&mut is_edited) {
            let wanted = exits.borrow_and_update().clone().unwrap_or_default();
            follow(&mut controllers, &wanted, earlier, tools);
            reported.clear();
        }
        let interfaces = controllers.values().map(|it| it.device().to_owned());
        let interfaces: BTreeSet<String> = interfaces.collect();
        let mut swept = None;
        if swept_for.as_ref() != Some(&interfaces) {
            swept = sweep(&controllers, &interfaces, tools).await;
            swept_for = swept.map(|_| interfaces);
        }
        let mut looks = Vec::new();
        for controller in controllers.values_mut() {
            looks.push(controller.look(tools).await);
        }
        for ((name, controller), found) in controllers.iter_mut().zip(looks) {
            let result = controller.keep(found, tools).await;
            if reported.insert(name.clone(), result.clone()).as_ref() != Some(&result) {
                context.report(name, &controller.exit, HealthCheck::WireGuard, result);
                changed_at = Instant::now();
            }
        }
        // A device that could not be removed may have a key that nothing here knows of.
        let is_swept = swept_for.is_some();
        if is_swept {
            let demands = controllers
                .iter()
                .filter_map(|(name, it)| Some((name.clone(), it.demand()?)));
            let new = Demands(demands.collect());
            (tools.shared.demands).send_if_modified(|old| update(old, new));
        }
        // Only now, when the Lease manager can see which keys the remaining devices have.
        if swept == Some(true) {
            tools.shared.has_freed_key.notify_one();
        }
        let is_quick = is_swept && changed_at.elapsed() < QUICK_FOR;
        tokio::select! {
            edited = exits.changed() => if edited.is_ok() { is_edited = true } else { return },
            () = tools.shared.has_answered.notified() => {}
            () = sleep(if is_quick { QUICK_ROUND } else { ROUND }), if !(is_swept && controllers.is_empty()) => {}
        }
    }
}

fn follow(
    controllers: &mut BTreeMap<String, Controller>,
    exits: &BTreeMap<String, Exit>,
    earlier: &Health,
    tools: &Tools,
) {
    let is_wireguard = |exit: &Exit| matches!(exit.kind, ExitKind::WireGuard { .. });
    controllers.retain(|name, _| exits.get(name).is_some_and(is_wireguard));
    for (name, exit) in exits {
        let ExitKind::WireGuard { source, .. } = &exit.kind else {
            continue;
        };
        let controller = controllers.entry(name.clone()).or_insert_with(|| {
            let earlier = earlier.results(name).next().cloned();
            Controller::new(name, exit, source, earlier.unwrap_or_default(), tools)
        });
        controller.redefine(exit, source, tools);
    }
}

/// Removes the devices of exits that are gone, and returns whether there were any. `None` if it failed.
async fn sweep(
    controllers: &BTreeMap<String, Controller>,
    interfaces: &BTreeSet<String>,
    tools: &Tools,
) -> Option<bool> {
    match tools.links.keep_only(interfaces).await {
        Ok(has_removed) => {
            (tools.shared.in_kernel.borrow_mut()).retain(|exit, _| controllers.contains_key(exit));
            Some(has_removed)
        }
        Err(error) => {
            tracing::error!("cannot remove the device of a former exit: {error:#}");
            None
        }
    }
}
