//! Sending one exit's health checks, and reading their answers.

use std::{
    collections::{BTreeMap, VecDeque, btree_map::Entry},
    io,
    net::{IpAddr, UdpSocket},
    os::fd::AsFd,
};

use bytemuck::{bytes_of, pod_read_unaligned};
use byway_datapath::OwnSockets;
use byway_ebpf::gateway::{Header, MAX_GATEWAYS, Offer, PORT, Path, Question, kind, token};

/// An answer to any of the last few questions shows that a gateway is alive.
const REMEMBERED: usize = 4 * MAX_GATEWAYS;

#[derive(Default)]
pub struct Questions {
    /// By this node's address, of which a question's token is made.
    sockets: BTreeMap<IpAddr, UdpSocket>,
    /// The token of each, which its answer repeats, and who was asked.
    open: VecDeque<(u64, String)>,
}

impl Questions {
    /// `term` is this node's if it is the holder, and else zero.
    pub fn ask(
        &mut self,
        gateway: String,
        path: &Path,
        (key, exit, term): (&[u64; 2], u32, u64),
        own: &OwnSockets,
    ) -> io::Result<()> {
        let [local, remote] = [path.local, path.gateway].map(|it| it.to_ip(path.family as u8));
        let socket = match self.sockets.entry(local) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let socket = UdpSocket::bind((local, 0))?;
                socket.set_nonblocking(true)?;
                own.add(socket.as_fd()).map_err(io::Error::other)?;
                entry.insert(socket)
            }
        };
        let question = Question {
            term,
            nonce: rand::random(),
        };
        let token = token(key, exit, &path.local, &question.as_tuple());
        let header = Header {
            kind: kind::ASK,
            exit,
            token,
            ..Header::default()
        };
        self.open.truncate(REMEMBERED);
        self.open.push_front((token, gateway));
        socket
            .send_to(
                &[bytes_of(&header), bytes_of(&question)].concat(),
                (remote, PORT),
            )
            .map(drop)
    }

    /// Gives each gateway that has answered, its offer, and whether its agent runs.
    pub fn answers(&mut self) -> Vec<(String, Offer, bool)> {
        let (mut answers, mut buffer) = (Vec::new(), [0; size_of::<Header>() + size_of::<Offer>()]);
        for socket in self.sockets.values() {
            // Bounded, since anyone can send to the socket.
            for _ in 0..16 * REMEMBERED {
                let Ok(len) = socket.recv(&mut buffer) else {
                    break;
                };
                let (header, offer) = buffer.split_at(size_of::<Header>());
                let header: Header = pod_read_unaligned(header);
                let asked = self
                    .open
                    .iter()
                    .position(|(token, _)| *token == header.token && len == buffer.len());
                if let Some((_, gateway)) = asked.and_then(|at| self.open.remove(at)) {
                    // An older answer that comes later would be out of date.
                    let older = asked.unwrap_or(0);
                    let mut index = 0..;
                    self.open
                        .retain(|(_, asked)| index.next() < Some(older) || *asked != gateway);
                    answers.push((gateway, pod_read_unaligned(offer), header.port != 0));
                }
            }
        }
        answers
    }
}
