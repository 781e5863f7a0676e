//! `gateway:` exits. [`Group`](byway_core::exits::gateway::Group) decides; this asks, listens and writes.
//!
//! It writes its own maps, so a failover does not wait for the loop.

mod controller;
mod frames;
mod key;
mod questions;
mod reach;

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use byway_config::Exit;
use byway_core::{
    exits::{
        CheckReport, CheckResult, Health,
        gateway::{Surroundings, id_of},
    },
    reconcile::update,
};
use byway_datapath::{GatewayEntries, GatewayTables};
use byway_io::clock;
use byway_kube::leases::Home;
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use self::{controller::Controller, key::Key};
use super::Context;

type Exits = BTreeMap<String, Exit>;

pub struct Setup {
    pub tables: GatewayTables,
    /// This node's name. A standby has that, and no `Home`.
    pub node: String,
    /// `None` until the programs are attached. It closes when the agent steps down.
    pub surroundings: watch::Receiver<Option<Surroundings>>,
}

pub struct Gateways {
    setup: Setup,
    home: Option<Home>,
    /// The exits whose devices are this node's to keep: the plain ones, and its tunnels as a gateway.
    with_devices: watch::Sender<Option<Exits>>,
    tunnel_results: watch::Receiver<BTreeMap<String, CheckResult>>,
}

/// What every exit's controller uses.
struct Tools<'a> {
    context: &'a Context,
    home: Option<Home>,
    node: String,
    tables: GatewayTables,
    key: Key,
    has_news: Arc<Notify>,
}

impl Gateways {
    /// Also gives the context for the checks of devices, whose word on a gateway's tunnel comes here.
    pub fn new(context: &Context, home: Option<Home>, setup: Setup) -> (Self, Context) {
        let (with_devices, exits) = watch::channel(None);
        let (results, tunnel_results) = watch::channel(BTreeMap::new());
        let to_the_loop = context.deliver.clone();
        let deliver = Arc::new(move |report: CheckReport| match report.about.is_elected {
            true => results.send_modify(|all| drop(all.insert(report.exit, report.result))),
            false => to_the_loop(report),
        });
        let of_devices = Context {
            exits,
            deliver,
            ..context.clone()
        };
        (
            Self {
                setup,
                home,
                with_devices,
                tunnel_results,
            },
            of_devices,
        )
    }

    pub async fn keep(mut self, context: &Context, earlier: &Health) {
        let Setup {
            tables,
            node,
            mut surroundings,
        } = self.setup;
        let mut exits = context.exits.clone();
        let mut inherited = tables.read().unwrap_or_default();
        let mut tools = Tools {
            context,
            key: Key::resume(inherited.values().find_map(|it| Some(it.exit?.key))),
            home: self.home,
            node,
            tables,
            has_news: Arc::default(),
        };
        let (mut controllers, mut checks) = (
            BTreeMap::<String, Controller>::new(),
            pin!(FuturesUnordered::new()),
        );
        let (mut wanted, mut published) = (Exits::new(), Exits::new());
        let mut is_edited = exits.wait_for(Option::is_some).await.is_ok();
        loop {
            if is_edited {
                wanted = exits.borrow_and_update().clone().unwrap_or_default();
                let is_kept = |name: &String, it: &Controller| {
                    wanted
                        .get(name)
                        .is_some_and(|exit| exit.is_same_way(&it.exit))
                };
                for (name, gone) in controllers.extract_if(.., |name, it| !is_kept(name, it)) {
                    inherited.insert(id_of(&name), gone.into_entries());
                }
                for (name, exit) in wanted.iter().filter(|(_, it)| it.gateway().is_some()) {
                    let controller = controllers.entry(name.clone()).or_insert_with(|| {
                        let held = inherited.remove(&id_of(name)).unwrap_or_default();
                        let (controller, check) =
                            Controller::new(name, exit, held, earlier, &tools);
                        checks.push(check);
                        controller
                    });
                    controller.redefine(exit, &tools);
                }
            }
            let around = surroundings.borrow_and_update().clone();
            let results = self.tunnel_results.borrow_and_update().clone();
            let is_gateway = controllers.values().any(Controller::is_gateway);
            tools.key.refresh(
                !controllers.is_empty(),
                is_gateway,
                context,
                tools.home.as_ref(),
            );
            let (mut next, mut floating) = (Duration::MAX, BTreeSet::new());
            for (name, controller) in &mut controllers {
                if let Some(around) = &around {
                    next = next.min(controller.turn(
                        &mut tools,
                        around,
                        results.get(name),
                        &mut floating,
                    ));
                }
            }
            // A former exit's resets leave by its device, which the loop removes after them.
            let has_device = |id: &u32| {
                around
                    .iter()
                    .flat_map(|it| it.network.links.values())
                    .any(|it| it.gateway_exit() == Some(*id))
            };
            for (id, mut held) in
                inherited.extract_if(.., |id, _| around.is_some() && !has_device(id))
            {
                let _ = tools
                    .tables
                    .write(id, &mut held, &GatewayEntries::default());
            }
            let tunnels = controllers.iter().filter(|(_, it)| it.runs_tunnel);
            let tunnels = BTreeMap::from_iter(
                tunnels.filter_map(|(name, it)| Some((name.clone(), it.exit.tunnel_on_gateway()?))),
            );
            if update(&mut published, tunnels.clone()) | is_edited {
                let plain = wanted
                    .clone()
                    .into_iter()
                    .filter(|(_, it)| it.gateway().is_none());
                self.with_devices
                    .send_if_modified(|old| update(old, Some(plain.chain(tunnels).collect())));
            }
            is_edited = false;
            tokio::select! {
                Some(_) = checks.next() => {}
                () = sleep(next.saturating_sub(clock::now())), if next != Duration::MAX => {}
                () = tools.has_news.notified() => {}
                () = tools.key.changed() => {}
                Ok(()) = self.tunnel_results.changed() => {}
                changed = exits.changed() => if changed.is_ok() { is_edited = true } else { return },
                changed = surroundings.changed() => if changed.is_err() { return },
            }
        }
    }
}
