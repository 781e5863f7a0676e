//! A TCP connection on which the agent stands in for a DNS server.
//!
//! The node's own TCP cannot do that: it would have to accept the connection, which a pod's policy
//! may forbid. Nothing is sent twice, since nothing is lost on the way into a pod.

use std::time::Duration;

use byway_ebpf::dns::{Client, Handoff};
use etherparse::{TcpHeader, TcpOptionElement};

use super::frame::{self, SEGMENT_LEN};

/// Less than the kernel hands over at once.
const WINDOW: u16 = 2048;
const IDLE: Duration = Duration::from_secs(10);
/// No query is longer, and the agent keeps no more of one.
const LONGEST_QUERY: usize = 4096;

/// For the root's SOA record, with its length.
const HARMLESS_QUERY: &[u8] = b"\0\x11\0\0\0\0\0\x01\0\0\0\0\0\0\0\0\x06\0\x01";

pub struct Takeover {
    pub client: Client,
    /// It began with the client's SYN, so no server knows of it.
    pub is_invited: bool,
    /// How many of its queries wait for a response.
    pub open_queries: usize,
    /// The next sequence number in each direction.
    received: u32,
    sent: u32,
    server_expects: Option<u32>,
    timestamps: Option<(u32, u32)>,
    unread: Vec<u8>,
    /// It ends once every query is answered.
    is_closing: bool,
    has_closed: bool,
    last_heard: Duration,
}

impl Takeover {
    pub fn begin(handoff: &Handoff) -> Option<Self> {
        let header = frame::tcp_header_of(handoff)?;
        Some(Self {
            client: handoff.client,
            is_invited: header.syn,
            open_queries: 0,
            received: handoff.sequence.wrapping_add(handoff.message_at),
            sent: if header.syn {
                rand::random()
            } else {
                header.acknowledgment_number
            },
            server_expects: None,
            timestamps: None,
            unread: Vec::new(),
            is_closing: false,
            has_closed: false,
            last_heard: Duration::ZERO,
        })
    }

    /// For a segment of a connection that the agent does not know, or has no room for.
    pub fn reset_for_client(handoff: &Handoff) -> Vec<Vec<u8>> {
        let header = frame::tcp_header_of(handoff)
            .map(|it| TcpHeader::new(0, 0, it.acknowledgment_number, 0));
        header.map_or_else(Vec::new, |it| {
            frame::segments(&handoff.client, TcpHeader { rst: true, ..it }, &[])
        })
    }

    /// For the segment at which the agent takes over. Some servers take it for a fault if a connection
    /// ends with no query, and the client's own may be none of their business.
    pub fn excuse_to_server(&mut self, handoff: &Handoff) -> Option<Vec<u8>> {
        let header =
            frame::tcp_header_of(handoff).filter(|it| !it.syn && handoff.is_behind_netkit == 0)?;
        let sequence_number = self.received.wrapping_add(handoff.carried);
        let data = if handoff.carried == 0 {
            HARMLESS_QUERY
        } else {
            &[]
        };
        self.server_expects = Some(sequence_number.wrapping_add(data.len() as u32));
        frame::to_server(
            &self.client,
            TcpHeader {
                sequence_number,
                fin: false,
                ..header
            },
            data,
        )
    }

    pub fn reset_for_server(&self) -> Option<Vec<u8>> {
        let header = TcpHeader::new(0, 0, self.server_expects?, 0);
        frame::to_server(
            &self.client,
            TcpHeader {
                rst: true,
                ..header
            },
            &[],
        )
    }

    /// Gives the queries that are now whole, and the frames that acknowledge the segment.
    pub fn take_in(
        &mut self,
        handoff: &Handoff,
        bytes: &[u8],
        now: Duration,
    ) -> (Vec<Vec<u8>>, Vec<Vec<u8>>) {
        let Some(header) = frame::tcp_header_of(handoff) else {
            return Default::default();
        };
        self.last_heard = now;
        if header.syn {
            let mut answer = TcpHeader {
                syn: true,
                ..self.header()
            };
            let _ = answer.set_options(&[TcpOptionElement::MaximumSegmentSize(SEGMENT_LEN as u16)]);
            self.sent = self.sent.wrapping_add(1);
            return (Vec::new(), frame::segments(&self.client, answer, &[]));
        }
        self.timestamps = frame::timestamps_of(&header);
        if let Some(new) = bytes.get(self.received.wrapping_sub(handoff.sequence) as usize..) {
            self.unread.extend(new);
            self.received = self
                .received
                .wrapping_add(new.len() as u32 + u32::from(header.fin));
            self.is_closing |= header.fin;
        }
        let mut queries = Vec::new();
        while let Some((len, rest)) = self.unread.split_first_chunk()
            && let Some(query) = rest.get(..u16::from_be_bytes(*len).into())
        {
            queries.push(query.to_vec());
            self.unread.drain(..2 + query.len());
        }
        if self.unread.len() > LONGEST_QUERY {
            self.unread.clear();
            self.is_closing = true;
        }
        (queries, frame::segments(&self.client, self.header(), &[]))
    }

    fn header(&self) -> TcpHeader {
        let mut header = TcpHeader::new(0, 0, self.sent, WINDOW);
        (header.ack, header.acknowledgment_number) = (true, self.received);
        if let Some((clients, servers)) = self.timestamps {
            let _ = header.set_options(&[TcpOptionElement::Timestamp(servers, clients)]);
        }
        header
    }

    pub fn send(&mut self, response: &[u8]) -> Vec<Vec<u8>> {
        if self.has_closed {
            return Vec::new();
        }
        let data = [&(response.len() as u16).to_be_bytes()[..], response].concat();
        let frames = frame::segments(
            &self.client,
            TcpHeader {
                psh: true,
                ..self.header()
            },
            &data,
        );
        self.sent = self.sent.wrapping_add(data.len() as u32);
        frames
    }

    /// The client asks what is left unanswered again, on a new connection.
    pub fn close_when_done(&mut self) {
        self.is_closing = true;
    }

    /// The frame that ends it, if that is due.
    pub fn finish(&mut self, now: Duration) -> Vec<Vec<u8>> {
        let is_due = (self.is_closing && self.open_queries == 0) || now > self.last_heard + IDLE;
        if self.has_closed || !is_due {
            return Vec::new();
        }
        let frames = frame::segments(
            &self.client,
            TcpHeader {
                fin: true,
                ..self.header()
            },
            &[],
        );
        (self.sent, self.has_closed) = (self.sent.wrapping_add(1), true);
        frames
    }

    /// It is kept a moment after its end, to acknowledge the client's FIN.
    pub fn is_over(&self, now: Duration) -> bool {
        self.has_closed
            && now
                > self.last_heard
                    + if self.is_closing {
                        Duration::from_secs(1)
                    } else {
                        2 * IDLE
                    }
    }
}
