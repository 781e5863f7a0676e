//! The real agent and the real programs in the kernel, seen from outside.

mod the_lab;
