//! Queries that the kernel could not answer, from their arrival to their response.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use anyhow::Result;
use byway_core::{
    names::{Reply, Upstream},
    reconcile::{Lane, Query, Reconciler, View},
};
use byway_datapath::Datapath;
use byway_ebpf::{
    dns::{Miss, TcpInvitation},
    flow::generation,
    routing::Prefix,
};
use byway_io::clock;
use tokio::sync::{mpsc, oneshot};

use super::lookups::Lookups;
use crate::resolver::{self, Question, Response, TcpFallback};

/// More from one sender get SERVFAIL.
const MAX_OPEN_PER_ASKER: usize = 4096;
const TCP_WINDOW: Duration = Duration::from_secs(5);

struct Pending {
    question: Question,
    /// The sender's generation.
    asker: u32,
    channel: Channel,
}

enum Channel {
    Udp(Box<Miss>),
    Tcp(IpAddr, oneshot::Sender<Vec<u8>>),
}

/// From the tasks that serve TCP, and those that forward a query.
enum Message {
    Asked(Question, Channel),
    Forwarded(u64, Option<Response>),
}

pub struct Queries {
    pending: BTreeMap<u64, Pending>,
    last_id: u64,
    /// By asker.
    open: BTreeMap<u32, usize>,
    tcp: TcpFallback,
    outbox: mpsc::UnboundedSender<Message>,
    inbox: mpsc::UnboundedReceiver<Message>,
}

impl Queries {
    pub fn new(tcp_port: u16) -> Self {
        let (outbox, inbox) = mpsc::unbounded_channel();
        let asked = outbox.clone();
        let ask = move |pod, question, respond| {
            drop(asked.send(Message::Asked(question, Channel::Tcp(pod, respond))))
        };
        Self {
            pending: BTreeMap::new(),
            last_id: 0,
            open: BTreeMap::new(),
            tcp: TcpFallback::new(tcp_port, ask),
            outbox,
            inbox,
        }
    }

    /// Waits for new queries, and meanwhile passes upstreams' responses on. It is safe to cancel.
    pub async fn next(
        &mut self,
        datapath: &mut Datapath,
        reconciler: &Reconciler,
    ) -> Result<Vec<Query>> {
        let arrived = loop {
            tokio::select! {
                misses = datapath.misses.next() => {
                    let of_miss = |miss: Miss| Some((Question::from_miss(&miss)?, Channel::Udp(Box::new(miss))));
                    break misses?.into_iter().filter_map(of_miss).collect();
                }
                Some(message) = self.inbox.recv() => match message {
                    Message::Asked(question, channel) => break vec![(question, channel)],
                    Message::Forwarded(id, response) => self.pass_on(id, response, datapath, reconciler),
                },
            }
        };
        let admit = |(question, channel)| self.admit(question, channel, datapath, reconciler);
        Ok(arrived.into_iter().filter_map(admit).collect())
    }

    fn admit(
        &mut self,
        question: Question,
        channel: Channel,
        datapath: &mut Datapath,
        reconciler: &Reconciler,
    ) -> Option<Query> {
        let (asker, view) = match &channel {
            Channel::Udp(miss) if miss.view == 0 => (miss.origin.generation, View::ClusterDns),
            Channel::Udp(miss) => (miss.origin.generation, View::Route(miss.view)),
            Channel::Tcp(pod, _) => {
                let view = if question.is_host_name() {
                    View::OfPod(*pod)
                } else {
                    View::ClusterDns
                };
                let asker = reconciler.generation_of(*pod);
                (asker.unwrap_or(generation::UNIDENTIFIED), view)
            }
        };
        self.last_id += 1;
        let (id, name) = (self.last_id, question.name.clone());
        let wants_addresses = question.wants_addresses();
        let pending = Pending {
            question,
            asker,
            channel,
        };
        self.pending.insert(id, pending);
        let open = self.open.entry(asker).or_default();
        *open += 1;
        if *open > MAX_OPEN_PER_ASKER {
            self.reply(id, &Reply::Failure, datapath, reconciler);
            return None;
        }
        Some(Query {
            id,
            name,
            wants_addresses,
            asker,
            view,
        })
    }

    pub fn forward(&mut self, id: u64, upstream: Upstream, lookups: &mut Lookups) {
        let Some(pending) = self.pending.get(&id) else {
            return;
        };
        let (question, outbox) = (pending.question.clone(), self.outbox.clone());
        let turn = lookups.turn(Lane::Asker(pending.asker), &question.name, &upstream);
        let resolver = lookups.resolver(upstream);
        tokio::spawn(async move {
            let _turn = turn.await;
            let _ = outbox.send(Message::Forwarded(id, resolver.forward(&question).await));
        });
    }

    fn pass_on(
        &mut self,
        id: u64,
        response: Option<Response>,
        datapath: &mut Datapath,
        reconciler: &Reconciler,
    ) {
        let channel = self.pending.get(&id).map(|it| &it.channel);
        let is_expansion = matches!(channel, Some(Channel::Udp(miss)) if miss.view == 0);
        match response {
            Some(response) if is_expansion && response.is_alias() => {
                self.reply(id, &Reply::NoSuchName, datapath, reconciler)
            }
            Some(response) => drop(self.send(id, |_| response, datapath, reconciler)),
            None => self.reply(id, &Reply::Failure, datapath, reconciler),
        }
    }

    pub fn reply(
        &mut self,
        id: u64,
        reply: &Reply,
        datapath: &mut Datapath,
        reconciler: &Reconciler,
    ) {
        self.send(id, |it| it.response(reply), datapath, reconciler);
    }

    /// A failure is of no interest: a sender that gets nothing asks again, or has gone.
    fn send(
        &mut self,
        id: u64,
        response: impl FnOnce(&Question) -> Response,
        datapath: &mut Datapath,
        reconciler: &Reconciler,
    ) -> Option<()> {
        let pending = self.pending.remove(&id)?;
        let (question, asker) = (pending.question, pending.asker);
        self.open.entry(asker).and_modify(|open| *open -= 1);
        let response = response(&question);
        let miss = match pending.channel {
            Channel::Tcp(_, respond) => {
                return respond.send(question.encode(response, || false)?).ok();
            }
            Channel::Udp(miss) => miss,
        };
        let (is_host, ifindex) = (asker == generation::HOST, miss.origin.ifindex);
        let mut invite = || {
            let (pod, until) = (miss.tuple.sender().ip(), clock::now() + TCP_WINDOW);
            let local = reconciler
                .tcp_address_for(pod, ifindex)
                .filter(|_| !is_host)?;
            self.tcp.invite(pod, local, until).ok()?;
            let invitation = TcpInvitation {
                resolver: miss.tuple.destination,
                listener: local.into(),
                expires: until.as_nanos() as u64,
            };
            datapath
                .invite_tcp(Prefix::new(ifindex, pod, 128), invitation)
                .ok()
        };
        let bytes = question.encode(response, || invite().is_some())?;
        let frame = resolver::reply_frame(&miss, &bytes)?;
        datapath.control.deliver(&frame, ifindex, is_host).ok()
    }

    pub fn tidy(&mut self) {
        self.open.retain(|_, open| *open > 0);
        self.tcp.tidy(clock::now());
    }
}
