//! Comparisons that fall through when they hold.
//!
//! The compiler's BPF back end takes no hints. On processors that forget their branch history at each
//! system call, every jump that is taken costs as much as dozens of instructions.

macro_rules! comparisons {
    ($($name:ident unless $failure:literal,)*) => {$(
        #[inline(always)]
        pub fn $name(a: u64, b: u64) -> bool {
            // SAFETY: it only compares two registers.
            unsafe {
                core::arch::asm!(
                    concat!("if {a} ", $failure, " {b} goto {no}"),
                    a = in(reg) a,
                    b = in(reg) b,
                    no = label { return false },
                    options(nomem, nostack),
                );
            }
            true
        }
    )*};
}

comparisons! {
    equal unless "!=",
    unequal unless "==",
    at_most unless ">",
}
