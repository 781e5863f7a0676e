//! The real agent and the real programs in the kernel, seen from outside.

mod support;

mod carrying;
mod cleanup;
mod coexistence;
mod degraded;
mod doctor;
mod edits;
mod exclusive;
mod exits;
mod failover;
mod faults;
mod flows;
mod following;
mod fragments;
mod hooks;
mod icmp_errors;
mod missing_hooks;
mod names;
mod never_captured;
mod other_kernels;
mod other_protocols;
mod outages;
mod pins;
mod promises;
mod reboots;
mod resets;
mod senders;
mod short_path;
mod sizes;
mod source_ports;
mod targets;
mod the_lab;
mod udp;
mod upgrade;
mod verdicts;
