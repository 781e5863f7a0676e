//! The checks that go through a gateway exit: its `probe`, and whether the network carries its floating addresses.

use std::{net::IpAddr, time::Duration};

use byway_config::Exit;
use byway_core::{
    codes::{self, warning},
    exits::{CheckResult, HealthCheck},
};
use tokio::{sync::watch, time::sleep};

use crate::exits::{Context, probe};

/// For the exit to be up, and the announcement to have arrived.
const FIRST_WAIT: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_secs(15);
const TRIES: usize = 3;

#[derive(Clone, Default, PartialEq)]
pub struct Plan {
    /// A node with no selected pod opens no connection through a gateway.
    pub is_busy: bool,
    /// On the holder: its device, and for each floating address the router there.
    pub routers: Vec<(String, IpAddr, IpAddr)>,
}

/// Returns when the plan's sender has gone.
pub async fn check(context: &Context, name: String, exit: Exit, mut plan: watch::Receiver<Plan>) {
    let device = exit.device().unwrap_or_default();
    loop {
        let Plan { is_busy, routers } = plan.borrow_and_update().clone();
        let probing = async {
            match is_busy {
                true => probe::watch(context, &name, &exit, device).await,
                false => context.report(&name, &exit, HealthCheck::Probe, CheckResult::default()),
            }
        };
        let pinging = async {
            context.report(&name, &exit, HealthCheck::Address, CheckResult::default());
            sleep(FIRST_WAIT).await;
            while !routers.is_empty() {
                let mut result = CheckResult::default();
                for (uplink, address, router) in &routers {
                    if !answers(context, device, *router).await
                        && answers(context, uplink, *router).await
                    {
                        let message = format!(
                            "the router {router} answers this node's own address, and not {address}"
                        );
                        let fix = "use an address of the gateways' subnet that the network lets move; in a cloud, assign the address to a gateway's interface";
                        result
                            .warnings
                            .push(warning(codes::ADDRESS_DROPPED, message).with_fix(fix));
                    }
                }
                context.report(&name, &exit, HealthCheck::Address, result);
                sleep(INTERVAL).await;
            }
        };
        let both = async { tokio::join!(probing, pinging, std::future::pending::<()>()) };
        tokio::select! {
            _ = both => {}
            changed = plan.changed() => if changed.is_err() { return },
        }
    }
}

async fn answers(context: &Context, device: &str, router: IpAddr) -> bool {
    for _ in 0..TRIES {
        if probe::answers(context, device, router).await {
            return true;
        }
    }
    false
}
