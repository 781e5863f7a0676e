//! Map types.
#![no_std]
