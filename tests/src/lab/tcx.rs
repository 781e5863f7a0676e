//! Another tool's view of a tcx hook, through the bpf system call.

use std::{
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use super::{
    Host,
    bpf::{bpf, words},
};

// From linux/bpf.h.
const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const PROG_DETACH: u32 = 9;
const PROG_TEST_RUN: u32 = 10;
const PROG_GET_FD_BY_ID: u32 = 13;
const PROG_QUERY: u32 = 16;
const LINK_GET_FD_BY_ID: u32 = 30;
const LINK_DETACH: u32 = 34;
const PROG_TYPE_SCHED_CLS: u32 = 3;
const F_BEFORE: u32 = 1 << 3;

const MOST_PROGRAMS: usize = 64;

#[derive(Clone, Copy, Debug)]
pub enum Direction {
    Ingress = 46,
    Egress = 47,
    /// What a pod sends by its netkit device.
    NetkitPeer = 55,
}

/// Both end the chain, as Cilium's programs do. Classic tc uses the same numbers.
#[derive(Clone, Copy)]
pub enum Verdict {
    Pass = 0,
    Drop = 2,
}

/// A program on a hook, by its id and its link's. A foreign one has no link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attached {
    pub program: u32,
    pub link: u32,
}

pub(super) type Instruction = [u8; 8];

pub(super) fn instruction(code: u8, to: u8, from: u8, offset: i16, value: i32) -> Instruction {
    let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), value.to_ne_bytes());
    [code, from << 4 | to, a, b, c, d, e, f]
}

pub struct Hook {
    host: Host,
    index: u32,
    direction: Direction,
}

impl Hook {
    pub fn new(host: &Host, device: &str, direction: Direction) -> Self {
        Self {
            host: host.clone(),
            index: host.index_of(device),
            direction,
        }
    }

    /// Loads a program that always returns `verdict`, and puts it before all others.
    pub fn attach_first(&self, verdict: Verdict) -> OwnedFd {
        let set_r0 = instruction(0xb7, 0, 0, 0, verdict as i32);
        self.attach(&[set_r0, instruction(0x95, 0, 0, 0, 0)], F_BEFORE)
    }

    pub(super) fn attach_last(&self, code: &[Instruction]) {
        self.attach(code, 0);
    }

    fn attach(&self, code: &[Instruction], flags: u32) -> OwnedFd {
        let ([code0, code1], [licence0, licence1]) = (words(code.as_ptr()), words(c"MIT".as_ptr()));
        let count = code.len() as u32;
        let mut load = [PROG_TYPE_SCHED_CLS, count, code0, code1, licence0, licence1];
        // SAFETY: both pointers are to live data that the kernel only reads; it returns a new descriptor.
        let program = unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &mut load).unwrap()) };
        self.change(PROG_ATTACH, &program, flags);
        program
    }

    pub fn detach(&self, program: &OwnedFd) {
        self.change(PROG_DETACH, program, 0);
    }

    /// Breaks the link of every program on the hook that has one, as `bpftool link detach` does.
    pub fn detach_links(&self) {
        let links = self.programs().unwrap().into_iter().map(|it| it.link);
        for link in links.filter(|link| *link != 0) {
            // SAFETY: neither command takes a pointer, and the first returns a new descriptor.
            unsafe {
                let link = OwnedFd::from_raw_fd(bpf(LINK_GET_FD_BY_ID, &mut [link]).unwrap());
                bpf(LINK_DETACH, &mut [link.as_raw_fd().cast_unsigned()]).unwrap();
            }
        }
    }

    /// In the order in which they run. Fails where the kernel has no tcx.
    pub fn programs(&self) -> io::Result<Vec<Attached>> {
        self.host.enter(|| {
            let (mut programs, mut links) = ([0u32; MOST_PROGRAMS], [0u32; MOST_PROGRAMS]);
            let mut query = [0; 16];
            query[..2].copy_from_slice(&[self.index, self.direction as u32]);
            query[4..6].copy_from_slice(&words(programs.as_mut_ptr()));
            query[6] = MOST_PROGRAMS as u32;
            query[10..12].copy_from_slice(&words(links.as_mut_ptr()));
            // SAFETY: both arrays have room for the stated count, and `query` for all the results.
            unsafe { bpf(PROG_QUERY, &mut query) }?;
            let found = programs.into_iter().zip(links).take(query[6] as usize);
            Ok(found
                .map(|(program, link)| Attached { program, link })
                .collect())
        })
    }

    /// It stays loaded for as long as the result lives.
    pub fn first_program(&self) -> Program {
        let id = self.programs().unwrap()[0].program;
        // SAFETY: the command takes no pointer, and returns a new descriptor.
        let fd = unsafe { OwnedFd::from_raw_fd(bpf(PROG_GET_FD_BY_ID, &mut [id]).unwrap()) };
        Program {
            fd,
            index: self.index,
        }
    }

    fn change(&self, command: u32, program: &OwnedFd, flags: u32) {
        let program = program.as_raw_fd().cast_unsigned();
        let mut attributes = [self.index, program, self.direction as u32, flags];
        // SAFETY: attaching and detaching take no pointer.
        let outcome = self.host.enter(|| unsafe { bpf(command, &mut attributes) });
        outcome.unwrap();
    }
}

/// A hook's program, to run on frames that then go nowhere.
pub struct Program {
    fd: OwnedFd,
    index: u32,
}

#[derive(Debug)]
pub struct Trial {
    pub verdict: i32,
    pub nanoseconds: u32,
    pub frame: Vec<u8>,
}

impl Program {
    /// As if `frame` had reached the node by `arrived_by`. The calling thread must be inside the hook's host.
    pub fn try_frame(&self, frame: &[u8], arrived_by: u32, segment_size: u32) -> Trial {
        // `struct __sk_buff`, up to `gso_size`.
        let mut context = [0; 45];
        (context[9], context[10], context[44]) = (arrived_by, self.index, segment_size);
        let (mut test, mut after) = ([0; 16], vec![0; frame.len() + 256]);
        test[0] = self.fd.as_raw_fd().cast_unsigned();
        (test[2], test[3], test[10]) = (
            frame.len() as u32,
            after.len() as u32,
            size_of_val(&context) as u32,
        );
        test[4..6].copy_from_slice(&words(frame.as_ptr()));
        test[6..8].copy_from_slice(&words(after.as_mut_ptr()));
        test[12..14].copy_from_slice(&words(context.as_ptr()));
        // SAFETY: the kernel reads `frame` and `context` and writes `after`, and is given the size of each.
        unsafe { bpf(PROG_TEST_RUN, &mut test) }.unwrap();
        after.truncate(test[3] as usize);
        Trial {
            verdict: test[1].cast_signed(),
            nanoseconds: test[9],
            frame: after,
        }
    }

    /// How many instructions the verifier walked.
    pub fn size(&self) -> u64 {
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.fd.as_raw_fd()));
        super::bpf::field(&info.unwrap(), "verified_insns").unwrap()
    }
}
