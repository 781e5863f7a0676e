//! Between the loop and the health checks of exits' health.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use byway_config::Exit;
use byway_core::exits::Health;
use byway_datapath::OwnSockets;
use byway_io::{clock, state::StateDir};
use byway_kube::leases::Home;
use byway_proxy::Relay;
use tokio::sync::watch;

use super::{Event, Events, Options};
use crate::{
    exits,
    exits::{CheckReport, Context, wireguard},
    sources::secrets::Secrets,
};

pub struct ExitHealth {
    pub known: Health,
    stored: Health,
    watched: watch::Sender<Option<BTreeMap<String, Exit>>>,
}

impl ExitHealth {
    pub fn start(
        options: &Options,
        state: &StateDir,
        home: Option<Home>,
        own_sockets: OwnSockets,
        secrets: Secrets,
        relay: Relay,
        events: Events,
    ) -> Result<Self> {
        let watched = watch::Sender::new(None);
        let context = Context {
            exits: watched.subscribe(),
            own_sockets,
            secrets,
            relay,
            tailscale_sockets: options.tailscale_sockets.clone(),
            deliver: Arc::new(move |said| drop(events.send(Event::Checked(Box::new(said))))),
        };
        let known = state.read_or_set_aside::<Health>().resume(clock::now());
        let tunnels = wireguard::Settings {
            home,
            resolver: options.resolver,
        };
        exits::spawn(context, tunnels, known.clone())?;
        Ok(Self {
            stored: known.clone(),
            known,
            watched,
        })
    }

    pub fn follow(&mut self, exits: &BTreeMap<String, Exit>) {
        self.known.follow(exits);
        self.watched
            .send_if_modified(|watched| watched.replace(exits.clone()).as_ref() != Some(exits));
    }

    /// Returns whether it bears on the tables.
    pub fn hear(&mut self, said: CheckReport) -> bool {
        self.known
            .hear(&said.exit, &said.about, said.check, said.result)
    }

    pub fn store(&mut self, state: &StateDir) -> Result<()> {
        if self.stored != self.known {
            state.write(&self.known)?;
            self.stored = self.known.clone();
        }
        Ok(())
    }
}
