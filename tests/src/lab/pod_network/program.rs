//! Small tc programs that act on a packet's destination, in the place of a CNI's.

use std::net::IpAddr;

use crate::lab::tcx::{Instruction, instruction};

// From linux/bpf.h.
const LOAD_WORD: u8 = 0x61;
const LOAD_BYTE: u8 = 0x71;
const COPY: u8 = 0xbf;
const SET: u8 = 0xb7;
const ADD: u8 = 0x07;
const SKIP_IF_ABOVE: u8 = 0x2d;
const SKIP_UNLESS: u8 = 0x55;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const DATA: i16 = 76;
const DATA_END: i16 = 80;

#[derive(Clone, Copy)]
pub enum Action {
    Next,
    Pass,
    Drop,
    Redirect(u32),
    RedirectToPeer(u32),
    /// By the node's routes, with the next hop's Ethernet address.
    RedirectToNeighbour(u32),
}

/// The first rule that matches decides.
#[derive(Default)]
pub struct Program(Vec<Instruction>);

impl Program {
    /// For packets whose destination shares its first `bytes`, or all that it has, with `address`.
    pub fn rule(mut self, address: IpAddr, bytes: usize, action: Action) -> Self {
        let (ether_type, start, octets) = match address {
            IpAddr::V4(it) => ([0x08, 0x00], 30, it.octets().to_vec()),
            IpAddr::V6(it) => ([0x86, 0xdd], 38, it.octets().to_vec()),
        };
        let wanted = (12..)
            .zip(ether_type)
            .chain((start..).zip(octets).take(bytes));
        let wanted: Vec<(i16, u8)> = wanted.collect();
        let mut rule = action.code();
        for &(offset, byte) in &wanted {
            let skip = instruction(SKIP_UNLESS, 5, 0, rule.len() as i16, byte.into());
            rule.splice(..0, [instruction(LOAD_BYTE, 5, 2, offset, 0), skip]);
        }
        let end = wanted.last().map_or(0, |(offset, _)| offset + 1);
        self.0.extend([
            instruction(LOAD_WORD, 2, 1, DATA, 0),
            instruction(LOAD_WORD, 3, 1, DATA_END, 0),
            instruction(COPY, 4, 2, 0, 0),
            instruction(ADD, 4, 0, 0, end.into()),
            instruction(SKIP_IF_ABOVE, 4, 3, rule.len() as i16, 0),
        ]);
        self.0.extend(rule);
        self
    }

    pub fn otherwise(self, action: Action) -> Vec<Instruction> {
        [self.0, action.code()].concat()
    }
}

impl Action {
    fn code(self) -> Vec<Instruction> {
        let set = |register, value| instruction(SET, register, 0, 0, value);
        let call = |helper, index: u32| {
            let arguments = [set(1, index.cast_signed()), set(2, 0), set(3, 0), set(4, 0)];
            [&arguments[..], &[instruction(CALL, 0, 0, 0, helper)]].concat()
        };
        let mut code = match self {
            Self::Next => vec![set(0, -1)],
            Self::Pass => vec![set(0, 0)],
            Self::Drop => vec![set(0, 2)],
            Self::Redirect(index) => call(23, index),
            Self::RedirectToNeighbour(index) => call(152, index),
            Self::RedirectToPeer(index) => call(155, index),
        };
        code.push(instruction(EXIT, 0, 0, 0, 0));
        code
    }
}
