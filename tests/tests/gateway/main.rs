//! The real agent and the real programs in the kernel, seen from outside.

mod support;

mod carrying;
mod cleanup;
mod coexistence;
mod edits;
mod exits;
mod flows;
mod fragments;
mod hooks;
mod icmp_errors;
mod names;
mod never_captured;
mod promises;
mod senders;
mod sizes;
mod source_ports;
mod targets;
mod the_lab;
mod verdicts;
