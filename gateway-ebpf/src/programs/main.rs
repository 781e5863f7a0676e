//! byway's tc programs. ARCHITECTURE.md draws the path that a packet takes through them.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, stmt_expr_attributes)]
#![expect(
    clippy::needless_borrows_for_generic_args,
    reason = "a key passed by value is copied to the 512-byte stack"
)]

mod common;
mod conntrack;
mod dns;
mod gateway;
mod hooks;
mod nat;
mod policy;

use aya_ebpf::{bindings::TC_ACT_REDIRECT, macros::classifier, programs::TcContext};

use crate::{
    common::{
        likely,
        maps::setting,
        scratch::Scratch,
        skb::{Skb, tag},
        verdict::{NEXT, Outcome},
    },
    conntrack::pass_cache,
    gateway::neighbours,
    hooks::{
        conclude::{Hook, conclude},
        control, from_net, from_pod, prefilter,
        short_path::{self, UNDECIDED},
        to_gateway, to_net, to_pod,
    },
    policy::hook_probe,
};

/// Ingress of a pod's veth, or the pod's end of a netkit device.
#[classifier]
fn byway_from_pod(context: TcContext) -> i32 {
    hook(
        &context,
        prefilter::passes_from_pod,
        short_path::from_pod,
        |skb| {
            hand_to_pod(skb).unwrap_or_else(|| {
                skb.clear_foreign_tag();
                run(skb, Hook::Pod, from_pod::from_pod)
            })
        },
    )
}

/// Ingress of a pod's netkit device, whose own hook cannot hand a packet back.
#[classifier]
fn byway_netkit_in(context: TcContext) -> i32 {
    hand_to_pod(Skb::from(&context)).unwrap_or(NEXT)
}

/// byway's own answers go past the CNI's programs, which never saw the question.
#[inline(always)]
fn hand_to_pod(skb: Skb) -> Option<i32> {
    (skb.tag() == tag::FOR_POD).then(|| {
        skb.set_tag(tag::NONE);
        skb.redirect_to_peer(skb.ifindex());
        TC_ACT_REDIRECT
    })
}

/// Egress of a pod's interface.
#[classifier]
fn byway_to_pod(context: TcContext) -> i32 {
    hook(
        &context,
        prefilter::passes_to_pod,
        short_path::to_pod,
        |skb| run(skb, Hook::ToPod, to_pod::to_pod),
    )
}

/// Egress of every uplink and exit.
#[classifier]
fn byway_to_net(context: TcContext) -> i32 {
    if !likely::unequal(Skb::from(&context).tag().into(), tag::JUDGED.into()) {
        return NEXT;
    }
    hook(
        &context,
        prefilter::passes_to_net,
        short_path::to_net,
        |skb| {
            if skb.tag() == tag::PROBE {
                return hook_probe::answer();
            }
            to_net::fragment_as_tagged(skb)
                .unwrap_or_else(|| run(skb, Hook::Uplink, to_net::to_net))
        },
    )
}

/// Ingress of every uplink and exit.
#[classifier]
fn byway_from_net(context: TcContext) -> i32 {
    hook(
        &context,
        prefilter::passes_from_net,
        short_path::from_net,
        |skb| {
            if skb.ethertype() == neighbours::ETHERTYPE_ARP.to_be().into() {
                return neighbours::arp(skb).unwrap_or(NEXT);
            }
            run(skb, Hook::Reply, from_net::from_net)
        },
    )
}

/// Egress of a gateway exit's own device.
#[classifier]
fn byway_to_gateway(context: TcContext) -> i32 {
    let skb = Skb::from(&context);
    if skb.tag() == tag::PROBE {
        return hook_probe::answer();
    }
    match to_net::fragment_as_tagged(skb) {
        None | Some(NEXT) => run(skb, Hook::Gateway, to_gateway::to_gateway),
        Some(dropped) => dropped,
    }
}

/// Never attached: the agent runs it.
#[classifier]
fn byway_control(context: TcContext) -> i32 {
    control::obey(Skb::from(&context)).map_or(1, u32::cast_signed)
}

#[inline(always)]
fn hook(
    context: &TcContext,
    passes: fn(Skb) -> bool,
    short_path: fn(Skb) -> i32,
    full_path: impl Fn(Skb) -> i32,
) -> i32 {
    /// Apart, so that the prefilter is a few lines of cache and saves no registers.
    #[inline(never)]
    fn apart(skb: Skb, full_path: impl Fn(Skb) -> i32) -> i32 {
        full_path(skb)
    }
    let skb = Skb::from(context);
    if passes(skb) {
        return NEXT;
    }
    let verdict = if setting!(has_short_path) != 0 {
        short_path(skb)
    } else {
        UNDECIDED
    };
    if verdict == UNDECIDED {
        apart(skb, full_path)
    } else {
        verdict
    }
}

#[inline(always)]
fn run(skb: Skb, hook: Hook, handle: fn(Skb, &mut Scratch) -> Outcome) -> i32 {
    let Some(scratch) = skb.is_ip().then(Scratch::for_hook).flatten() else {
        return NEXT;
    };
    pass_cache::note_arrival(skb, scratch);
    let outcome = handle(skb, scratch);
    conclude(skb, scratch, hook, outcome)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}

/// `bpf_check_mtu` is open only to programs that declare a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
