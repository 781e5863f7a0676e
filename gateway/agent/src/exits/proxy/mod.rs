//! A proxy's health. Pods' connections show most of it; checks fill the gaps only where that pays.

mod locate;
mod sockets;
mod supply;

use std::{
    future,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use byway_api::relay::{Cause, Failure};
use byway_config::{Exit, Proxy, problem::Problem};
use byway_core::{
    codes::{self},
    exits::{CheckResult, HealthCheck},
    reconcile::update,
};
use byway_proxy::{Endpoint, Relay, upstream::Upstream};
use tokio::{
    sync::watch,
    time::{sleep, sleep_until, timeout},
};

pub use self::sockets::Sockets;
use super::{Context, proxy::supply::supply};

/// With a fallback, a silent death is known after at most these two together.
const QUIET_TIME: Duration = Duration::from_millis(700);
const URGENT_CHECK_TIME: Duration = Duration::from_millis(1900);
/// With none, nothing is gained by haste, and open connections are lost by a mistake.
const CHECK_TIME: Duration = Duration::from_secs(8);
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
/// A wrong password, tried each second, would lock the account.
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// Makes the exit usable by the relay, and reports, until it is dropped.
pub async fn keep(context: &Context, name: &str, exit: &Exit, proxy: &Proxy) {
    let relay = &context.relay;
    let registration = relay.register(name, proxy.clone());
    let upstream = &*registration.upstream;
    let probe = exit.probe.as_ref();
    let probe = probe.and_then(|it| Endpoint::new(it.server.clone(), it.port?).ok());
    let (verdict, warnings) = (watch::Sender::new(None), watch::Sender::new(Vec::new()));
    let report = async {
        let (mut verdict, mut warnings) = (verdict.subscribe(), warnings.subscribe());
        let (mut recent_failure, mut reported) = (upstream.warning.subscribe(), None);
        let mut input = relay.input();
        let _ = verdict.wait_for(Option::is_some).await;
        loop {
            let trouble: Option<Failure> = verdict.borrow().clone().and_then(Result::err);
            let recent = (recent_failure.borrow().clone()).filter(|it| {
                trouble.is_none() && it.lapses_at.is_none_or(|at| Instant::now() < at)
            });
            let lapses_at = recent.as_ref().and_then(|it| it.lapses_at);
            let mut result = CheckResult {
                trouble: trouble.map(problem_of).or(input.borrow().trouble()),
                warnings: warnings.borrow().clone(),
                ..CheckResult::default()
            };
            let recent = recent.map(|it| it.failure.warning(codes::PROXY_HANDSHAKE_FAILED));
            result.warnings.extend(recent);
            result.warnings.extend(input.borrow().warning());
            result.hosts.extend(proxy.server.name().map(str::to_owned));
            if update(&mut reported, Some(result.clone())) {
                context.report(name, exit, HealthCheck::Proxy, result);
            }
            tokio::select! {
                _ = verdict.changed() => {}
                _ = warnings.changed() => {}
                _ = recent_failure.changed() => {}
                _ = input.changed() => {}
                () = sleep_until(lapses_at.unwrap_or_else(Instant::now).into()), if lapses_at.is_some() => {}
            }
        }
    };
    tokio::join!(
        supply(context, upstream, &warnings),
        keep_checking(relay, name, upstream, probe.as_ref(), &verdict),
        report
    );
}

fn problem_of(failure: Failure) -> Problem {
    let code = match failure.cause {
        Cause::NoSecret => codes::SECRET_UNUSABLE,
        Cause::ProxyUnreachable => codes::PROXY_UNREACHABLE,
        _ => codes::PROXY_CHECK_FAILED,
    };
    failure.warning(code)
}

async fn keep_checking(
    relay: &Relay,
    name: &str,
    upstream: &Upstream,
    probe: Option<&Endpoint>,
    verdict: &watch::Sender<Option<Result<(), Failure>>>,
) {
    let (mut access, mut environment) = (upstream.access.subscribe(), relay.environment());
    let mut retry = RETRY;
    let _ = access.wait_for(Option::is_some).await;
    loop {
        access.mark_unchanged();
        let is_urgent = environment.borrow().has_fallback(name);
        let began = Instant::now();
        let found = match check_twice(upstream, probe, is_urgent).await {
            // That says nothing of the proxy.
            Err(failure) if failure.cause == Cause::NoSlot => {
                verdict.borrow().clone().unwrap_or(Ok(()))
            }
            // It is only busy.
            Err(_) if probe.is_none() && upstream.answered_at() > Some(began) => Ok(()),
            found => found,
        };
        let pause = match found.as_ref().map_err(|it| it.cause) {
            Err(Cause::Proxy407 | Cause::Proxy403) => Some(retry),
            Err(Cause::ProxyUnreachable | Cause::NoSecret) => Some(RETRY),
            Err(_) if is_urgent => Some(RETRY),
            Err(_) => Some(retry),
            Ok(()) if is_urgent => Some(QUIET_TIME),
            Ok(()) => probe.map(|_| PROBE_INTERVAL),
        };
        let is_up = found.is_ok();
        retry = if is_up {
            RETRY
        } else {
            LONGEST_RETRY.min(retry * 2)
        };
        verdict.send_replace(Some(found));

        let is_due = async {
            let Some(pause) = pause else {
                return future::pending().await;
            };
            sleep(pause).await;
            while let Some(at) = upstream.answered_at()
                && is_up
                && probe.is_none()
                && at.elapsed() < pause
            {
                sleep_until((at + pause).into()).await;
            }
        };
        let is_in_doubt = async {
            sleep_until((began + RETRY).into()).await;
            upstream.recheck.notified().await;
        };
        tokio::select! {
            () = is_due => {}
            () = is_in_doubt, if is_up => {}
            _ = access.changed() => retry = RETRY,
            _ = environment.wait_for(|it| it.has_fallback(name) != is_urgent) => {}
        }
    }
}

/// One lost packet or one refusal is not enough. A slow first try may still win.
async fn check_twice(
    upstream: &Upstream,
    probe: Option<&Endpoint>,
    is_urgent: bool,
) -> Result<(), Failure> {
    let time = if is_urgent {
        URGENT_CHECK_TIME
    } else {
        CHECK_TIME
    };
    let has_connected = AtomicBool::new(false);
    let check = async |delay: Duration| {
        sleep(delay).await;
        check(upstream, probe, is_urgent, &has_connected).await
    };
    let tries = async {
        let first = std::pin::pin!(check(Duration::ZERO));
        let second = std::pin::pin!(check(URGENT_CHECK_TIME / 2));
        match futures::future::select(first, second).await.factor_first() {
            (Err(failure), other) if is_worth_a_second_try(&failure) => other.await,
            (found, _) => found,
        }
    };
    timeout(time, tries).await.unwrap_or_else(|_| {
        Err(if has_connected.load(Ordering::Relaxed) {
            Failure::stalled()
        } else {
            upstream.no_answer()
        })
    })
}

fn is_worth_a_second_try(failure: &Failure) -> bool {
    !matches!(
        failure.cause,
        Cause::Proxy407 | Cause::Proxy403 | Cause::NoSecret
    )
}

async fn check(
    upstream: &Upstream,
    probe: Option<&Endpoint>,
    is_urgent: bool,
    has_connected: &AtomicBool,
) -> Result<(), Failure> {
    let stream = upstream.dial().await?;
    has_connected.store(true, Ordering::Relaxed);
    stream.allow_orderly_close();
    if let Some(probe) = probe {
        let asked = upstream.ask_for(&stream, probe);
        let answer = upstream
            .demote_if_slow(stream.tcp().peer_addr(), asked)
            .await;
        return answer.map_err(|mut failure| {
            failure.message = format!("probing {probe}, {failure}");
            failure
        });
    }
    if !is_urgent {
        return Ok(());
    }
    // The kernel of a frozen proxy still takes connections.
    let Err(fault) = upstream.health_check(&stream).await else {
        upstream.answers_checks.store(true, Ordering::Relaxed);
        return Ok(());
    };
    // Some proxies hang up on every question. If this one has not, it is a load balancer that does.
    let failure = fault.in_handshake();
    if failure.cause == Cause::ProxyTls || upstream.answers_checks.load(Ordering::Relaxed) {
        return Err(failure);
    }
    Ok(())
}
