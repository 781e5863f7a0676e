//! SNAT and DNAT, and forwarding a flow's packets into its exit.

pub mod direct;
pub mod forward;
pub mod fragment;
pub mod hairpin;
pub mod later_fragments;
pub mod mss;
pub mod rewrite;
