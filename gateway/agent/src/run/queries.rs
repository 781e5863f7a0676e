//! Queries that the kernel could not answer, from their arrival to their response.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use byway_core::names::Reply;
use byway_datapath::{Datapath, Hooks};
use byway_ebpf::{
    dns::{Miss, TcpInvitation},
    flow::generation,
    routing::Prefix,
};
use tokio::sync::oneshot;

use super::{Event, Events, topology::Topology};
use crate::{
    resolver,
    resolver::{Question, Response, TcpFallback},
};

/// More from one sender get SERVFAIL.
const MAX_OPEN_PER_ASKER: usize = 4096;
const TCP_WINDOW: Duration = Duration::from_secs(5);

pub struct Query {
    pub question: Question,
    /// The sender's generation.
    pub asker: u32,
    pub channel: Channel,
}

pub enum Channel {
    Udp(Box<Miss>),
    Tcp(IpAddr, oneshot::Sender<Vec<u8>>),
}

pub struct Queries {
    pub arrived: Vec<Query>,
    /// By the key of the name whose lookup they wait for, with their views.
    pub waiting: BTreeMap<String, Vec<(Query, u64)>>,
    /// All is known for these, and may not be in the kernel yet.
    pub ready: Vec<(Query, u64)>,
    pub responses: Vec<(Query, Response)>,
    open: BTreeMap<u32, usize>,
    tcp: TcpFallback,
}

impl Query {
    pub fn of_miss(miss: &Miss) -> Option<Self> {
        Some(Self {
            question: Question::from_miss(miss)?,
            asker: miss.origin.generation,
            channel: Channel::Udp(Box::new(*miss)),
        })
    }
}

impl Queries {
    pub fn new(tcp_port: u16, events: Events) -> Self {
        let ask = move |pod, question, respond| {
            let query = Query {
                question,
                asker: generation::UNIDENTIFIED,
                channel: Channel::Tcp(pod, respond),
            };
            drop(events.send(Event::Asked(vec![query])));
        };
        let (arrived, waiting, ready, responses, open) = Default::default();
        Self {
            arrived,
            waiting,
            ready,
            responses,
            open,
            tcp: TcpFallback::new(tcp_port, ask),
        }
    }

    pub fn take_in(&mut self, mut query: Query, topology: &Topology) {
        if let Channel::Tcp(pod, _) = query.channel {
            query.asker = topology
                .owners
                .iter()
                .find(|(address, _)| *address == pod)
                .map_or(query.asker, |(_, owner)| owner.generation);
        }
        let open = self.open.entry(query.asker).or_default();
        *open += 1;
        if *open <= MAX_OPEN_PER_ASKER {
            self.arrived.push(query);
        } else {
            let response = query.question.response(&Reply::Failure);
            self.responses.push((query, response));
        }
    }

    pub fn send_responses(
        &mut self,
        datapath: &mut Datapath,
        topology: &Topology,
        hooks: &Hooks,
        now: Duration,
    ) {
        for (query, response) in std::mem::take(&mut self.responses) {
            self.open.entry(query.asker).and_modify(|open| *open -= 1);
            // A sender that has gone, or gets nothing, asks again or no longer cares.
            let _ = self.send(query, response, datapath, topology, hooks, now);
        }
    }

    fn send(
        &mut self,
        query: Query,
        response: Response,
        datapath: &mut Datapath,
        topology: &Topology,
        hooks: &Hooks,
        now: Duration,
    ) -> Option<()> {
        let miss = match query.channel {
            Channel::Tcp(_, respond) => {
                return respond
                    .send(query.question.encode(response, || false)?)
                    .ok();
            }
            Channel::Udp(miss) => miss,
        };
        let is_host = query.asker == generation::HOST;
        let mut invite = || {
            let (pod, until) = (miss.tuple.sender().ip(), now + TCP_WINDOW);
            // Only a pod's egress hook can make our segments come from its resolver.
            let can_steer = !is_host && !hooks.ingress_only.contains(&miss.origin.ifindex);
            let local = topology.address_for(pod).filter(|_| can_steer)?;
            self.tcp.invite(pod, local, until).ok()?;
            let invitation = TcpInvitation {
                resolver: miss.tuple.destination,
                listener: local.into(),
                expires: until.as_nanos() as u64,
            };
            datapath
                .invite_tcp(Prefix::new(miss.origin.ifindex, pod, 128), invitation)
                .ok()
        };
        let bytes = query.question.encode(response, || invite().is_some())?;
        datapath
            .control
            .deliver(
                &resolver::reply_frame(&miss, &bytes)?,
                miss.origin.ifindex,
                is_host,
            )
            .ok()
    }

    pub fn tidy(&mut self, now: Duration) {
        self.open.retain(|_, open| *open > 0);
        self.tcp.tidy(now);
    }
}
