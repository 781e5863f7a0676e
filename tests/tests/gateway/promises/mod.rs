//! The five promises, one to a file.

mod kernel_carries_on;
mod no_harm;
mod no_leak;
mod no_way_round_the_firewall;
mod nothing_silent;
