//! One exit: which file it goes by, and keeping its device in line with that.

use std::sync::Arc;

use anyhow::Result;
use byway_config::{Diagnostic, Exit, SecretSource, problem::Problem};
use byway_core::{
    codes::{self, warning},
    exits::{
        CheckResult,
        wireguard::{
            Changes, Demand, Device, Entry, Held, Key, KeyId, Pool, Tunnel, default_mtu, outdated,
        },
    },
};
use byway_datapath::net::WireGuardLink;
use ring::digest::{SHA256, digest};
use tokio::sync::watch;

use super::{Tools, endpoints::Endpoints, peers::Peers};
use crate::sources::secrets::Reading;

/// Nodes of every release must agree on it, since it names the Leases.
fn id_of(key: &Key) -> KeyId {
    let hash = digest(&SHA256, &[b"byway lease ", key.expose()].concat());
    let first_half = hash.as_ref().first_chunk().copied().unwrap_or_default();
    KeyId(u128::from_be_bytes(first_half))
}

fn device_failure(error: anyhow::Error) -> Problem {
    match error.downcast::<Diagnostic>() {
        Ok(why) => why.warning(),
        Err(error) => warning(codes::WIREGUARD_DEVICE_FAILED, format!("{error:#}")),
    }
}

pub struct Controller {
    name: String,
    pub exit: Exit,
    source: SecretSource,
    readings: watch::Receiver<Reading>,
    /// `None` until the source has been read.
    pool: Option<Result<Pool, Problem>>,
    held: Option<Held>,
    /// The last good version of the held key's file. An adopted device may have none.
    entry: Option<Arc<Entry>>,
    /// The last agent's result for the exit.
    earlier: CheckResult,
    ifindex: Option<u32>,
    default_mtu: Option<u32>,
    endpoints: Endpoints,
    peers: Peers,
}

impl Controller {
    pub fn new(
        name: &str,
        exit: &Exit,
        source: &SecretSource,
        earlier: CheckResult,
        tools: &Tools,
    ) -> Self {
        let mut readings = tools.secrets.follow(source);
        readings.mark_changed();
        Self {
            name: name.to_owned(),
            exit: exit.clone(),
            source: source.clone(),
            readings,
            pool: None,
            held: None,
            entry: None,
            ifindex: None,
            default_mtu: None,
            endpoints: Endpoints::default(),
            peers: Peers::resume(&earlier),
            earlier,
        }
    }

    /// The device carries on until the new source has a key for it.
    pub fn redefine(&mut self, exit: &Exit, source: &SecretSource, tools: &Tools) {
        self.exit = exit.clone();
        if self.source != *source {
            (self.source, self.pool) = (source.clone(), None);
            self.readings = tools.secrets.follow(source);
            self.readings.mark_changed();
        }
    }

    pub fn device(&self) -> &str {
        self.exit.device().unwrap_or_default()
    }

    /// `None` for a file, which is this node's alone, and on a gateway, which must take over with no API server.
    pub fn demand(&self) -> Option<Demand> {
        (matches!(self.source, SecretSource::Secret(_)) && !self.exit.is_elected)
            .then(|| self.choices())
    }

    fn choices(&self) -> Demand {
        match &self.pool {
            Some(Ok(pool)) => pool.demand(self.held.as_ref()),
            _ => Demand::of_unread_pool(self.held.as_ref()),
        }
    }

    /// Notes the key that the device has now. Every controller does so before any gives its device a key.
    pub async fn look(&mut self, tools: &Tools) -> Result<Option<(WireGuardLink, Device)>> {
        if self.readings.has_changed().unwrap_or_default() {
            let reading = self.readings.borrow_and_update().clone();
            self.pool = reading.map(|data| match data {
                Ok(data) => Pool::read(&self.source, data.iter(), id_of),
                Err(why) => Err(why.warning()),
            });
        }
        let found = match tools.links.find(self.device()).await? {
            Some(link) => Some((link, tools.kernel.read(self.device()).await?)),
            None => None,
        };
        let key = (found.as_ref()).and_then(|(_, device)| device.private_key.as_ref().map(id_of));
        tools.note_in_kernel(&self.name, key.into_iter().collect());
        if self.held.is_none() {
            let file = self.earlier.facts.key_file.take();
            self.held = key.map(|key| Held { key, file });
        }
        let ifindex = found.as_ref().map(|(link, _)| link.index);
        if std::mem::replace(&mut self.ifindex, ifindex).is_some_and(|old| Some(old) != ifindex) {
            self.peers = Peers::default();
        }
        Ok(found)
    }

    pub async fn keep(
        &mut self,
        found: Result<Option<(WireGuardLink, Device)>>,
        tools: &Tools,
    ) -> CheckResult {
        let mut result = CheckResult::default();
        let kept = async {
            let found = found.map_err(device_failure)?;
            self.converge(found, tools, &mut result).await
        };
        if let Err(problem) = kept.await {
            result.trouble = Some(problem);
        }
        let mut warnings = match &self.pool {
            Some(Ok(pool)) => pool.warnings(self.held.as_ref()),
            Some(Err(why)) if self.held.is_some() => vec![outdated(why)],
            _ => Vec::new(),
        };
        if let Some(entry) = &self.entry {
            warnings.extend(entry.warnings(self.exit.resolver.is_some()));
            result.hosts = entry.tunnel.hosts().into_iter().map(String::from).collect();
        } else if self.held.is_some() {
            result.hosts = self.earlier.hosts.clone();
        }
        warnings.extend(self.endpoints.failures());
        result.warnings.extend(warnings);
        (result.warnings).retain(|warning| Some(warning) != result.trouble.as_ref());
        result.facts.key_file = self.held.as_ref().and_then(|held| held.file.clone());
        result
    }

    async fn converge(
        &mut self,
        found: Option<(WireGuardLink, Device)>,
        tools: &Tools,
        result: &mut CheckResult,
    ) -> Result<(), Problem> {
        let chosen = self.choose(tools, result);
        self.hold(chosen.as_ref().ok().copied(), tools);
        let (link, device) = match (chosen, found) {
            (Ok(_), Some(found)) => found,
            (Ok(_), None) if self.entry.is_some() => {
                let link = tools.links.add(self.device()).await;
                (link.map_err(device_failure)?, Device::default())
            }
            (Ok(_), None) => {
                let message = "its device is gone, and its file cannot be read to make another";
                return Err(warning(codes::SECRET_UNUSABLE, message));
            }
            (Err(why), found) => {
                if let Some((link, _)) = found {
                    tools.links.remove(&link).await.map_err(device_failure)?;
                }
                return Err(why);
            }
        };
        self.peers.observe(&device, link.unsendable);
        self.peers.report(&device, result);
        if let Some(entry) = self.entry.clone() {
            let applied = self.apply(&entry.tunnel, &link, &device, tools, result);
            applied.await.map_err(device_failure)?;
        }
        Ok(())
    }

    /// The key to use, or why the exit may have none.
    fn choose(&self, tools: &Tools, result: &mut CheckResult) -> Result<KeyId, Problem> {
        let choices = self.choices();
        let (source, pending) = (&self.source, |it| warning(codes::EXIT_NOT_READY, it));
        if choices.offered.is_empty() {
            let why = match &self.pool {
                Some(Ok(pool)) => pool.emptiness(&self.source),
                Some(Err(why)) => Some(why.clone()),
                None => None,
            };
            return Err(why.unwrap_or_else(|| pending(format!("{source} has not been read yet"))));
        }
        let api_error =
            (tools.shared.api_error.borrow().clone()).filter(|_| self.demand().is_some());
        let api_error = api_error.map(|why| {
            let message = format!("cannot claim a key of {source}: {why}");
            warning(codes::WIREGUARD_LEASE_FAILED, message)
        });
        result.warnings.extend(api_error.clone());
        let key = if self.demand().is_none() {
            choices.offered.first().copied()
        } else {
            let verdict = tools.shared.verdicts.borrow().get(&self.name).cloned();
            let granted = verdict
                .transpose()?
                .filter(|key| choices.offered.contains(key));
            granted.or(choices.in_use)
        };
        let Some(key) = key else {
            return Err(
                api_error.unwrap_or_else(|| pending(format!("it is claiming a key of {source}")))
            );
        };
        let in_kernel = tools.shared.in_kernel.borrow();
        let mut others = in_kernel.iter().filter(|(exit, _)| **exit != self.name);
        if let Some((other, _)) = others.find(|(_, keys)| keys.contains(&key)) {
            let message = format!("the exit `{other}` has the same key");
            return Err(
                warning(codes::WIREGUARD_DUPLICATE_KEY, message).with_fix("give each its own")
            );
        }
        Ok(key)
    }

    fn hold(&mut self, key: Option<KeyId>, tools: &Tools) {
        let pool = self.pool.as_ref().and_then(|pool| pool.as_ref().ok());
        let newest = key.and_then(|key| pool?.entry(key).cloned());
        self.entry = newest.or(self.entry.take().filter(|entry| Some(entry.key) == key));
        self.held = match &self.entry {
            Some(entry) => Some(Held {
                key: entry.key,
                file: Some(entry.file.clone()),
            }),
            None => self.held.take().filter(|held| Some(held.key) == key),
        };
        let mut in_kernel = tools.shared.in_kernel.borrow_mut();
        in_kernel.entry(self.name.clone()).or_default().extend(key);
        let hosts = self.entry.as_ref().map(|entry| entry.tunnel.hosts());
        (self.endpoints).follow(hosts.unwrap_or_default(), &tools.resolver);
    }

    async fn apply(
        &mut self,
        tunnel: &Tunnel,
        link: &WireGuardLink,
        device: &Device,
        tools: &Tools,
        result: &mut CheckResult,
    ) -> Result<()> {
        let mtu = match tunnel.mtu.or(self.default_mtu) {
            Some(mtu) => mtu,
            None => *(self.default_mtu).insert(default_mtu(&tools.links.0.network().await?)),
        };
        let mut changes = device.changes_for(tunnel, |peer, current| {
            let addresses = self.endpoints.addresses_of(peer.endpoint.as_ref()?);
            self.peers.move_to(peer, addresses, current)
        });
        if tunnel.listen_port == 0 && self.peers.needs_new_port(device) {
            // The kernel picks one.
            changes.listen_port = Some(0);
        }
        if changes != Changes::default() {
            tools.kernel.change(self.device(), changes).await?;
        }
        let refused = tools.links.fit(link, &tunnel.addresses, mtu).await?;
        for address in refused {
            let message = format!("ignored the `Address` {address}: this node has IPv6 turned off");
            (result.warnings).push(warning(codes::WIREGUARD_SETTING_IGNORED, message));
        }
        Ok(())
    }
}
