//! What a TCP segment shows of its connection's state.
//!
//! Every segment is forwarded, but one that its receiver would ignore must not end the flow.

use crate::flow::{Flow, seen};

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

/// More than any real connection has in flight.
const WINDOW: u32 = 1 << 27;

/// A SYN and a FIN each take one sequence number.
#[inline(always)]
pub fn numbers_taken_by(flags: u8) -> u32 {
    u32::from((flags & FIN) + (flags & SYN) / SYN)
}

pub struct Segment {
    pub flags: u8,
    pub sequence: u32,
    /// The sequence number that follows it.
    pub end: u32,
    pub ack: u32,
}

impl Segment {
    #[inline(always)]
    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// As bits of [`seen`]. `expected` is the receiver's latest acknowledgement.
    #[inline(always)]
    fn progress(&self, expected: u32) -> u8 {
        let is_in_window =
            || expected == 0 || self.end.wrapping_sub(expected).wrapping_add(WINDOW) < 2 * WINDOW;
        let is_fin = self.has(FIN) && is_in_window();
        seen::PACKET | (u8::from(self.has(ACK)) * seen::ACK) | (u8::from(is_fin) * seen::FIN)
    }
}

/// A retransmission does not take it back. A stray number does, but only until the next true one.
#[inline(always)]
fn advance(known: &mut u32, number: u32) {
    if known.wrapping_sub(number) >= WINDOW || *known == 0 {
        *known = number;
    }
}

/// A receiver takes a reset only at the very number that it expects (RFC 5961). That is its latest
/// acknowledgement, or the end of data that it has yet to acknowledge.
impl Flow {
    /// For a plain acknowledgement on an open connection.
    #[inline(always)]
    pub fn track_steady_sent(&mut self, segment: &Segment) {
        advance(&mut self.sent_end, segment.end);
        advance(&mut self.last_ack, segment.ack);
    }

    #[inline(always)]
    pub fn track_steady_received(&mut self, segment: &Segment) {
        advance(&mut self.server_end, segment.end);
        advance(&mut self.server_ack, segment.ack);
    }

    #[inline(always)]
    pub fn track_sent(&mut self, segment: &Segment) {
        if segment.has(RST) {
            if segment.sequence == self.server_ack || segment.sequence == self.sent_end {
                self.sent |= seen::RESET;
            }
            return;
        }
        self.sent |= segment.progress(self.server_ack);
        advance(&mut self.sent_end, segment.end);
        if segment.has(ACK) {
            advance(&mut self.last_ack, segment.ack);
        }
    }

    #[inline(always)]
    pub fn track_received(&mut self, segment: &Segment) {
        if segment.has(RST) {
            let is_taken = if self.received & seen::ACK == 0 {
                let after_syn = self.first_sequence.wrapping_add(1);
                segment.has(ACK) && (segment.ack == after_syn || segment.ack == self.sent_end)
            } else {
                segment.sequence == self.last_ack || segment.sequence == self.server_end
            };
            if is_taken {
                self.received |= seen::PACKET | seen::RESET;
            }
            return;
        }
        // A server that goes on after a reset did not send it.
        self.received = self.received & !seen::RESET | segment.progress(self.last_ack);
        advance(&mut self.server_end, segment.end);
        if segment.has(ACK) {
            advance(&mut self.server_ack, segment.ack);
            if self.sent & seen::FIN != 0 && segment.ack == self.sent_end {
                self.received |= seen::FIN_ACK;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::{address::protocol, flow::Phase};

    /// Both wrap around within a test.
    const OURS: u32 = u32::MAX - 50;
    const THEIRS: u32 = u32::MAX - 150;
    const FAR: u32 = 1 << 30;

    fn segment(flags: u8, [from, to]: [u32; 2], [start, len]: [u32; 2], acked: u32) -> Segment {
        let sequence = from.wrapping_add(start);
        Segment {
            flags,
            sequence,
            end: sequence.wrapping_add(len),
            ack: to.wrapping_add(acked),
        }
    }

    fn send(flow: &mut Flow, flags: u8, bytes: [u32; 2], acked: u32) -> Phase {
        flow.track_sent(&segment(flags, [OURS, THEIRS], bytes, acked));
        flow.phase()
    }

    fn receive(flow: &mut Flow, flags: u8, bytes: [u32; 2], acked: u32) -> Phase {
        flow.track_received(&segment(flags, [THEIRS, OURS], bytes, acked));
        flow.phase()
    }

    fn opening() -> Flow {
        let mut flow = Flow::zeroed();
        (flow.original.protocol, flow.first_sequence) = (protocol::TCP, OURS);
        send(&mut flow, SYN, [0, 1], 0);
        flow
    }

    /// The sender has 100 bytes in flight, and the server 200. Each has sent the first ten twice.
    fn open() -> Flow {
        let mut flow = opening();
        receive(&mut flow, SYN | ACK, [0, 1], 1);
        send(&mut flow, ACK, [1, 100], 1);
        receive(&mut flow, ACK, [1, 200], 1);
        send(&mut flow, ACK, [1, 10], 1);
        assert_eq!(receive(&mut flow, ACK, [1, 10], 1), Phase::Open);
        flow
    }

    #[test]
    fn only_a_reset_that_the_receiver_may_take_closes_a_flow() {
        for start in [0, 1, 2, 11, 101, 102, 201, 202, FAR] {
            let is_closed = |phase| phase == Phase::Closed;
            let by_sender = is_closed(send(&mut open(), RST | ACK, [start, 0], 1));
            let by_server = is_closed(receive(&mut open(), RST | ACK, [start, 0], 1));
            assert_eq!(by_sender, [1, 101].contains(&start), "{start}");
            assert_eq!(by_server, [1, 201].contains(&start), "{start}");
        }
    }

    #[test]
    fn a_refusal_must_acknowledge_the_syn() {
        let refuse = |flags, acked| receive(&mut opening(), flags, [0, 0], acked);
        assert_eq!(refuse(RST | ACK, 1), Phase::Closed);
        assert_eq!(refuse(RST | ACK, FAR), Phase::Opening);
        assert_eq!(refuse(RST, 1), Phase::Opening);
    }

    #[test]
    fn a_stray_fin_changes_nothing_and_the_true_ones_close_the_flow() {
        let flow = &mut open();
        assert_eq!(send(flow, FIN | ACK, [FAR, 1], 1), Phase::Open);
        assert_eq!(receive(flow, FIN | ACK, [FAR, 1], 1), Phase::Open);
        assert_eq!(send(flow, FIN | ACK, [101, 1], 201), Phase::Closing);
        assert_eq!(receive(flow, FIN | ACK, [201, 1], 101), Phase::Closing);
        assert_eq!(receive(flow, ACK, [202, 0], 102), Phase::Closed);
    }
}
