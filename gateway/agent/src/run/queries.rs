//! What the kernel hands over of DNS, from its arrival to the response.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    net::SocketAddr,
    time::Duration,
};

use anyhow::Result;
use byway_core::{
    names::{Reply, Upstream},
    reconcile::{Heard, Lane, Query, View},
};
use byway_datapath::Datapath;
use byway_ebpf::dns::{Client, Handoff, UDP_PAYLOAD, handoff, way};
use byway_io::clock;
use tokio::{sync::mpsc, time::sleep};

use super::lookups::Lookups;
use crate::resolver::{self, HeldSegment, Question, Response, Takeover};

/// More from one sender get SERVFAIL.
const MAX_OPEN_PER_ASKER: usize = 4096;
const MAX_TAKEOVERS: usize = 16_384;
const TCP_WINDOW: Duration = Duration::from_secs(5);
/// How much longer than the agent's own answer a pod's server may take.
const PATIENCE: Duration = Duration::from_millis(300);

/// A client's address and port, and the interface at which it was seen.
type Socket = (SocketAddr, u32);

fn socket_of(client: &Client) -> Socket {
    (client.tuple.sender(), client.origin.ifindex)
}

struct Pending {
    question: Question,
    client: Client,
    channel: Channel,
    view: View,
    /// What a server has answered.
    response: Option<Response>,
}

enum Channel {
    Datagram,
    /// The query has gone on to the client's server too.
    Passed,
    /// In the place of a server's datagram of this length, which may be truncated.
    HeldDatagram(usize, bool),
    Takeover,
    HeldSegment(Box<HeldSegment>),
}

enum Message {
    Forwarded(u64, Option<Response>),
    /// The client's server may have stayed silent.
    Overdue(u64, Response),
}

pub struct Queries {
    pending: BTreeMap<u64, Pending>,
    last_id: u64,
    /// By asker.
    open: BTreeMap<u32, usize>,
    /// By the query's own id.
    passed: BTreeMap<(Socket, u16), u64>,
    takeovers: BTreeMap<Socket, Takeover>,
    outbox: mpsc::UnboundedSender<Message>,
    inbox: mpsc::UnboundedReceiver<Message>,
}

impl Default for Queries {
    fn default() -> Self {
        let (outbox, inbox) = mpsc::unbounded_channel();
        Self {
            pending: BTreeMap::new(),
            last_id: 0,
            open: BTreeMap::new(),
            passed: BTreeMap::new(),
            takeovers: BTreeMap::new(),
            outbox,
            inbox,
        }
    }
}

impl Queries {
    /// Waits for what the loop must decide, and meanwhile does the rest. It is safe to cancel.
    pub async fn next(&mut self, datapath: &mut Datapath) -> Result<Vec<Query>> {
        let mut queries = Vec::new();
        while queries.is_empty() {
            tokio::select! {
                handoffs = datapath.handoffs.next() => {
                    for (handoff, bytes) in handoffs? {
                        if matches!(handoff.kind, handoff::FIRST_SEGMENT | handoff::CLIENT_SEGMENT) {
                            queries.extend(self.take_segment(&handoff, &bytes, datapath));
                        } else {
                            queries.extend(self.take_message(&handoff, &bytes, datapath));
                        }
                    }
                }
                Some(message) = self.inbox.recv() => match message {
                    Message::Forwarded(id, response) => queries.extend(self.pass_on(id, response, datapath)),
                    Message::Overdue(id, response) => drop(self.send(id, response, datapath)),
                },
            }
        }
        Ok(queries)
    }

    fn take_message(
        &mut self,
        handoff: &Handoff,
        bytes: &[u8],
        datapath: &mut Datapath,
    ) -> Option<Query> {
        let (client, kind) = (handoff.client, handoff.kind);
        let (segment, bytes) = match kind {
            handoff::SERVER_SEGMENT => {
                HeldSegment::read(handoff, bytes).map(|(held, it)| (Some(held), it))?
            }
            _ => (None, bytes.get(2..)?),
        };
        let message = Response::read(bytes)?;
        let question = Question::of(&message)?;
        if let Some(earlier) = self
            .passed
            .get(&(socket_of(&client), question.id))
            .filter(|_| segment.is_none())
        {
            self.close(*earlier);
        }
        let of_client = View::Of(client.tuple.sender().ip());
        let (view, channel) = match (kind, segment) {
            (handoff::ANSWERED, _) => return None,
            (handoff::QUERY, _) if handoff.view == 0 => (View::ClusterDns, Channel::Datagram),
            (handoff::QUERY, _) => (View::Route(handoff.view), Channel::Datagram),
            (handoff::PASSED, _) => (View::Route(handoff.view), Channel::Passed),
            (_, Some(segment)) => (of_client, Channel::HeldSegment(Box::new(segment))),
            _ => (
                of_client,
                Channel::HeldDatagram(bytes.len(), message.is_truncated()),
            ),
        };
        let response = matches!(view, View::Of(_)).then_some(message);
        let heard = response
            .as_ref()
            .map(|it| it.heard(kind == handoff::TRUSTED_RESPONSE));
        self.admit(
            Pending {
                question,
                client,
                channel,
                view,
                response,
            },
            heard,
            datapath,
        )
    }

    fn take_segment(
        &mut self,
        handoff: &Handoff,
        bytes: &[u8],
        datapath: &mut Datapath,
    ) -> Vec<Query> {
        let (client, socket) = (handoff.client, socket_of(&handoff.client));
        let is_first = handoff.kind == handoff::FIRST_SEGMENT;
        if is_first {
            self.takeovers.remove(&socket);
        }
        let has_room = self.takeovers.len() < MAX_TAKEOVERS;
        let takeover = match (self.takeovers.entry(socket), Takeover::begin(handoff)) {
            (Entry::Occupied(known), _) => known.into_mut(),
            (Entry::Vacant(place), Some(mut new)) if is_first && has_room => {
                tell_server(&client, new.excuse_to_server(handoff), datapath);
                place.insert(new)
            }
            _ => {
                deliver(&client, Takeover::reset_for_client(handoff), datapath);
                return Vec::new();
            }
        };
        let (messages, frames) = takeover.take_in(handoff, bytes, clock::now());
        let questions = Vec::from_iter(
            messages
                .iter()
                .filter_map(|it| Question::of(&Response::read(it)?)),
        );
        takeover.open_queries += questions.len();
        deliver(
            &client,
            [frames, takeover.finish(clock::now())].concat(),
            datapath,
        );
        let admit = |question| {
            let (channel, view) = (Channel::Takeover, View::Of(client.tuple.sender().ip()));
            self.admit(
                Pending {
                    question,
                    client,
                    channel,
                    view,
                    response: None,
                },
                None,
                datapath,
            )
        };
        questions.into_iter().filter_map(admit).collect()
    }

    fn admit(
        &mut self,
        pending: Pending,
        heard: Option<Heard>,
        datapath: &mut Datapath,
    ) -> Option<Query> {
        self.last_id += 1;
        let query = pending.query(self.last_id, pending.view, heard);
        if matches!(pending.channel, Channel::Passed) {
            self.passed
                .insert((socket_of(&pending.client), pending.question.id), query.id);
        }
        self.pending.insert(query.id, pending);
        let open = self.open.entry(query.asker).or_default();
        *open += 1;
        if *open > MAX_OPEN_PER_ASKER {
            self.reply(query.id, &Reply::Failure, datapath);
            return None;
        }
        Some(query)
    }

    fn close(&mut self, id: u64) -> Option<Pending> {
        let pending = self.pending.remove(&id)?;
        self.open
            .entry(pending.client.origin.generation)
            .and_modify(|open| *open -= 1);
        if matches!(pending.channel, Channel::Passed) {
            self.passed
                .remove(&(socket_of(&pending.client), pending.question.id));
        }
        Some(pending)
    }

    /// For a query that no route wants. The agent asks cluster DNS only for a client that meant to.
    pub fn forward_unrouted(
        &mut self,
        id: u64,
        upstream: Upstream,
        lookups: &mut Lookups,
        datapath: &mut Datapath,
    ) {
        let pending = self
            .pending
            .get(&id)
            .filter(|it| matches!(it.channel, Channel::Takeover));
        let takeover = pending.and_then(|it| self.takeovers.get_mut(&socket_of(&it.client)));
        match takeover.filter(|it| !it.is_invited && it.client.asks_resolver == 0) {
            Some(takeover) => {
                takeover.open_queries = takeover.open_queries.saturating_sub(1);
                takeover.close_when_done();
                let frames = takeover.finish(clock::now());
                deliver(&takeover.client, frames, datapath);
                self.close(id);
            }
            None => self.forward(id, upstream, lookups),
        }
    }

    pub fn forward(&mut self, id: u64, upstream: Upstream, lookups: &mut Lookups) {
        let Some(pending) = self.pending.get(&id) else {
            return;
        };
        let (question, outbox) = (pending.question.clone(), self.outbox.clone());
        let turn = lookups.turn(
            Lane::Asker(pending.client.origin.generation),
            &question.name,
            &upstream,
        );
        let resolver = lookups.resolver(upstream);
        tokio::spawn(async move {
            let _turn = turn.await;
            let _ = outbox.send(Message::Forwarded(id, resolver.forward(&question).await));
        });
    }

    /// Gives the query back to the loop if the response may lead to a routed name.
    fn pass_on(
        &mut self,
        id: u64,
        response: Option<Response>,
        datapath: &mut Datapath,
    ) -> Option<Query> {
        let pending = self.pending.get_mut(&id)?;
        let reply = match &response {
            None => Reply::Failure,
            Some(it) if matches!(pending.view, View::ClusterDns) && it.is_alias() => {
                Reply::NoSuchName
            }
            Some(_) => Reply::Unchanged,
        };
        let heard = response.as_ref().map(|it| it.heard(false));
        pending.response = response;
        if reply == Reply::Unchanged && pending.question.wants_addresses() {
            return Some(pending.query(id, View::Of(pending.client.tuple.sender().ip()), heard));
        }
        self.reply(id, &reply, datapath);
        None
    }

    pub fn reply(&mut self, id: u64, reply: &Reply, datapath: &mut Datapath) -> Option<()> {
        let pending = self.pending.get_mut(&id)?;
        let unchanged = pending
            .response
            .take()
            .filter(|_| *reply == Reply::Unchanged)
            .and_then(Response::if_whole);
        let response = unchanged.unwrap_or_else(|| pending.question.response(reply));
        if !matches!(pending.channel, Channel::Passed) {
            return self.send(id, response, datapath);
        }
        let outbox = self.outbox.clone();
        tokio::spawn(async move {
            sleep(PATIENCE).await;
            let _ = outbox.send(Message::Overdue(id, response));
        });
        Some(())
    }

    /// A failure is of no interest: a sender that gets nothing asks again, or has gone.
    fn send(&mut self, id: u64, response: Response, datapath: &mut Datapath) -> Option<()> {
        let Pending {
            question,
            client,
            channel,
            ..
        } = self.close(id)?;
        let frames = match channel {
            Channel::Datagram | Channel::Passed => {
                // The client's server may not speak TCP, or not know the name.
                let invite = |is_cut| {
                    is_cut
                        && datapath
                            .invite_tcp(client.tuple, clock::now() + TCP_WINDOW)
                            .is_ok()
                };
                vec![resolver::datagram(
                    &client,
                    &question.encode(response, question.datagram_len, invite)?,
                )?]
            }
            Channel::HeldDatagram(len, is_truncated) => {
                // A response does not say how long a one the client takes.
                let bytes =
                    question.encode(response, len.clamp(512, UDP_PAYLOAD.into()), |is_cut| {
                        is_cut || is_truncated
                    })?;
                vec![resolver::datagram(&client, &bytes)?]
            }
            Channel::HeldSegment(held) => {
                let message = question.encode_exactly(response, held.message_len)?;
                held.with_message(&client, &message)
            }
            Channel::Takeover => {
                let takeover = self.takeovers.get_mut(&socket_of(&client))?;
                takeover.open_queries = takeover.open_queries.saturating_sub(1);
                let frames = takeover.send(&question.encode(response, u16::MAX.into(), |_| false)?);
                [frames, takeover.finish(clock::now())].concat()
            }
        };
        deliver(&client, frames, datapath);
        Some(())
    }

    pub fn tidy(&mut self, datapath: &Datapath) {
        let now = clock::now();
        self.open.retain(|_, open| *open > 0);
        self.takeovers.retain(|_, takeover| {
            let frames = takeover.finish(now);
            deliver(&takeover.client, frames, datapath);
            if takeover.is_over(now) {
                tell_server(&takeover.client, takeover.reset_for_server(), datapath);
            }
            !takeover.is_over(now)
        });
    }
}

impl Pending {
    fn query(&self, id: u64, view: View, heard: Option<Heard>) -> Query {
        Query {
            id,
            name: self.question.name.clone(),
            wants_addresses: self.question.wants_addresses(),
            asker: self.client.origin.generation,
            view,
            heard,
        }
    }
}

fn tell_server(client: &Client, frame: Option<Vec<u8>>, datapath: &Datapath) {
    let way = if client.way == way::INBOUND {
        way::OUTBOUND
    } else {
        way::INBOUND
    };
    deliver(&Client { way, ..*client }, Vec::from_iter(frame), datapath);
}

fn deliver(client: &Client, frames: Vec<Vec<u8>>, datapath: &Datapath) {
    for frame in frames {
        let _ = datapath.control.respond(&frame, client);
    }
}
