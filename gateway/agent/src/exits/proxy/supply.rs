//! Keeping a proxy's addresses, credentials and certificates fresh.

use std::{future, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use byway_api::relay::{Cause, Failure};
use byway_config::{Scheme, Server, problem::Problem};
use byway_core::codes::{self};
use byway_io::tls;
use byway_proxy::{
    Credentials,
    upstream::{Access, Upstream},
};
use tokio::{sync::watch, time::sleep};

use super::{locate, locate::locate};
use crate::{exits::Context, sources::secrets::LastGood};

/// After this, a Secret that has not been read is a reason to be down.
const FIRST_READING: Duration = Duration::from_secs(4);

/// `None` until the first try.
type Located = Option<Result<Vec<SocketAddr>, Failure>>;

pub(super) async fn supply(
    context: &Context,
    upstream: &Upstream,
    warnings: &watch::Sender<Vec<Problem>>,
) {
    let (proxy, scheme) = (&upstream.proxy, upstream.proxy.scheme);
    let mut credentials = proxy.credentials.as_ref().map(|source| {
        LastGood::follow(&context.secrets, source, move |data| {
            Credentials::read(data, scheme)
        })
    });
    let mut own_tls = (proxy.tls.as_ref())
        .map(|source| LastGood::follow(&context.secrets, source, tls::client_config));
    let default_tls = (scheme == Scheme::Https && own_tls.is_none()).then(|| {
        (tls::public_client_config().map(Arc::new))
            .map_err(|why| Failure::new(Cause::ProxyTls, why.to_string()))
    });
    let (located, mut addresses) = watch::channel(None);
    let mut locating = pin!(keep_locating(context, upstream, &located));
    let (mut deadline, mut is_late) = (pin!(sleep(FIRST_READING)), false);
    loop {
        let mut has_new_secret = false;
        tokio::select! {
            () = &mut locating => {}
            _ = addresses.changed() => {}
            () = changed(&mut credentials) => has_new_secret = true,
            () = changed(&mut own_tls) => has_new_secret = true,
            () = &mut deadline, if !is_late => {
                is_late = true;
                if upstream.access.borrow().is_some() {
                    continue;
                }
            }
        }
        if has_new_secret {
            upstream.warning.send_replace(None);
        }
        let outdated = [
            outdated(&credentials, "credentials"),
            outdated(&own_tls, "certificates"),
        ];
        warnings.send_replace(outdated.into_iter().flatten().collect());

        let is_waiting = is_unread(&credentials) || is_unread(&own_tls);
        let Some(addresses) = addresses
            .borrow()
            .clone()
            .filter(|_| is_late || !is_waiting)
        else {
            continue;
        };
        let gather = || {
            Ok(Arc::new(Access {
                credentials: value(&credentials, "credentials")?,
                tls: value(&own_tls, "tls")?.or(default_tls.clone().transpose()?),
                addresses: addresses?,
            }))
        };
        upstream.access.send_replace(Some(gather()));
    }
}

async fn changed<T>(kept: &mut Option<LastGood<T>>) {
    match kept {
        Some(kept) => kept.changed().await,
        None => future::pending().await,
    }
}

fn is_unread<T>(kept: &Option<LastGood<T>>) -> bool {
    kept.as_ref()
        .is_some_and(|it| it.value().is_none() && it.error().is_none())
}

fn value<T>(kept: &Option<LastGood<T>>, field: &str) -> Result<Option<Arc<T>>, Failure> {
    let value = kept.as_ref().map(|kept| {
        let why = kept
            .error()
            .map_or("it has not been read yet", |it| &it.message);
        let fix = kept.error().and_then(|it| it.fix.as_deref());
        let missing = || Failure::new(Cause::NoSecret, format!("`{field}`: {why}")).with_fix(fix);
        kept.value().ok_or_else(missing)
    });
    value.transpose()
}

fn outdated<T>(kept: &Option<LastGood<T>>, what: &str) -> Option<Problem> {
    let error = kept.as_ref().filter(|it| it.value().is_some())?.error()?;
    let mut why = error
        .clone()
        .about(format!("the last good {what} stay in use"));
    why.code = codes::SECRET_OUTDATED;
    Some(why.warning())
}

/// Never returns. When a lookup fails, the last addresses stay.
async fn keep_locating(context: &Context, upstream: &Upstream, located: &watch::Sender<Located>) {
    let at_port = |address| SocketAddr::new(address, upstream.proxy.port);
    let name = match &upstream.proxy.server {
        Server::Name(name) => name,
        Server::Address(address) => {
            located.send_replace(Some(Ok(vec![at_port(*address)])));
            return future::pending().await;
        }
    };
    let mut environment = context.relay.environment();
    let _ = environment.wait_for(|it| !it.resolvers.is_empty()).await;
    loop {
        let resolvers = environment.borrow().resolvers.clone();
        let (found, life) = match locate(name, resolvers, &context.own_sockets).await {
            Ok((addresses, life)) => (Ok(addresses.into_iter().map(at_port).collect()), life),
            Err(why) => (Err(Failure::unreachable(why)), locate::RETRY),
        };
        located.send_if_modified(|known| {
            let is_worse = found.is_err() && matches!(known, Some(Ok(_)));
            !is_worse && known.replace(found) != *known
        });
        sleep(life).await;
    }
}
