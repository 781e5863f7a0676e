//! What a CPU has learned since the timer's last tick, which spares the short path two helper calls.

use aya_ebpf::helpers::bpf_jiffies64;

use super::{
    likely::{at_most, equal},
    maps::now,
    skb::Skb,
};

/// No working device has a lower MTU, so a stale answer lets no packet through that is too big.
const SMALL: u64 = 576;

#[repr(C)]
pub struct Tick {
    jiffies: u64,
    now: u64,
    /// A device that was there in this tick, with room for a small packet. Deleting one takes longer than a tick.
    exit: u32,
}

impl Tick {
    /// The coarse clock, which stands still between ticks. Call it first.
    #[inline(always)]
    pub fn now(&mut self) -> u64 {
        // SAFETY: the helper takes no argument. The verifier replaces it with a load.
        let jiffies = unsafe { bpf_jiffies64() };
        if !equal(jiffies, self.jiffies) {
            (self.jiffies, self.now, self.exit) = (jiffies, now(), 0);
        }
        self.now
    }

    #[inline(always)]
    pub fn number(&self) -> u64 {
        self.jiffies
    }

    /// False also if the device is gone.
    #[inline(always)]
    pub fn fits(&mut self, skb: Skb, exit: u32, len: u32) -> bool {
        if equal(exit.into(), self.exit.into()) && at_most(len.into(), SMALL) {
            return true;
        }
        let mtu = skb.mtu_of(exit).unwrap_or(0);
        if u64::from(mtu) >= SMALL {
            self.exit = exit;
        }
        len <= mtu
    }
}
