//! From what a hook decided to what the kernel is told.

use aya_ebpf::bindings::{BPF_F_INGRESS, TC_ACT_REDIRECT};
use byway_ebpf::{flow::side, reason::Reason};

use crate::{
    common::{
        answer,
        answer::Answer,
        atomic, flow_events,
        maps::{ROUTE_COUNTERS, entry, setting},
        scratch::Scratch,
        skb::{Skb, tag},
        verdict::{NEXT, Outcome, Stop, discard, log},
    },
    conntrack::pass_cache,
    nat::later_fragments,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    Pod,
    Uplink,
    /// Packets on their way in. Most are refused with no answer.
    Reply,
    ToPod,
    Gateway,
}

impl Hook {
    /// Of its entries in the pass cache.
    #[inline(always)]
    pub fn side(self) -> u8 {
        match self {
            Self::Pod => side::POD,
            Self::Reply => side::REPLY,
            Self::Uplink | Self::ToPod | Self::Gateway => side::STACK,
        }
    }
}

#[inline(always)]
pub fn conclude(skb: Skb, scratch: &mut Scratch, hook: Hook, outcome: Outcome) -> i32 {
    if scratch.packet.is_first_fragment {
        later_fragments::record(skb, scratch, matches!(outcome, Err(Stop::Drop(_))));
    }
    let reason = match outcome {
        Ok(()) => return TC_ACT_REDIRECT,
        Err(Stop::Pass) => {
            if setting!(has_short_path) != 0 {
                pass_cache::record_if_plain(skb, scratch, hook.side());
            }
            return NEXT;
        }
        Err(Stop::Consumed) => {
            // Nowhere. A drop would reach a local sender as an error.
            skb.redirect(0, 0);
            return TC_ACT_REDIRECT;
        }
        Err(Stop::Drop(reason)) => reason,
    };
    if let Some(counters) = entry(ROUTE_COUNTERS.get_ptr_mut(scratch.route)) {
        atomic::add(&mut counters.refused, 1);
    }
    log(skb, &scratch.packet.tuple, Some(reason));
    // A packet that is too big is sent again, smaller.
    if matches!(hook, Hook::Pod | Hook::Uplink) && reason != Reason::TooBig {
        flow_events::refused(
            scratch,
            reason,
            hook == Hook::Uplink && skb.ingress_ifindex() == 0,
        );
    }
    let answer = match reason {
        Reason::ExitDown
        | Reason::BrokenRoute
        | Reason::NoTarget
        | Reason::NotAllowed
        | Reason::Exclusive
        | Reason::ProxyTcpOnly
        | Reason::TableFull
        | Reason::ShareUsed
        | Reason::NoFreePort
        | Reason::DnsUnroutable
        | Reason::FlowGone => Answer::Refusal,
        Reason::StaleConntrack => Answer::EndEntry,
        Reason::TooBig => Answer::TooBig,
        Reason::NoRoute => Answer::NoRoute,
        Reason::OtherProtocol => Answer::NoProtocol,
        Reason::UnidentifiedPod
        | Reason::UplinkUnhooked
        | Reason::PodUnhooked
        | Reason::ExitMissing
        | Reason::OtherPort
        | Reason::GatewayForged
        | Reason::GatewayUnready
        | Reason::StrayFragment
        | Reason::DnsFlood
        | Reason::DnsHeld
        | Reason::Malformed
        | Reason::TtlExpired
        | Reason::KernelRefused => return discard(reason),
    };
    let dropped = discard(reason);
    let is_answered = match hook {
        Hook::Pod | Hook::Uplink => true,
        Hook::Reply => {
            scratch.may_answer || scratch.device.is_relay != 0 || reason == Reason::TooBig
        }
        Hook::ToPod | Hook::Gateway => false,
    };
    if !is_answered || answer::turn_into(skb, scratch, answer).is_err() {
        return dropped;
    }
    send_back(skb, hook);
    TC_ACT_REDIRECT
}

#[inline(always)]
pub fn send_back(skb: Skb, hook: Hook) {
    match hook {
        // A netkit device runs its hook as the pod sends, before the packet has arrived anywhere.
        Hook::Pod if skb.ingress_ifindex() == 0 => {
            skb.set_tag(tag::FOR_POD);
            skb.redirect(skb.ifindex(), BPF_F_INGRESS);
        }
        Hook::Pod => skb.redirect_to_peer(skb.ifindex()),
        // Back in through the stack, which undoes its own NAT.
        Hook::Uplink | Hook::ToPod | Hook::Gateway => skb.redirect(skb.ifindex(), BPF_F_INGRESS),
        Hook::Reply => {
            skb.set_tag(tag::JUDGED);
            skb.redirect(skb.ifindex(), 0);
        }
    }
}
