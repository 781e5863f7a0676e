//! Answering health checks. The kernel does it, so that a gateway whose agent has died still counts.

use byway_ebpf::{
    gateway::{Exit, Header, Offer, PORT, Question, Service, kind},
    reason::Reason,
    settings::{FROZEN_AFTER_SECONDS, duty},
};

use super::remote;
use crate::common::{
    answer,
    checksum::Sum,
    liveness_socket,
    scratch::Scratch,
    skb::{ETHERNET_LEN, Skb, tag},
    verdict::Outcome,
};

const LEN: u32 = (8 + size_of::<Header>() + size_of::<Offer>()) as u32;

#[inline(never)]
pub fn answer(skb: Skb, scratch: &mut Scratch, exit: &Exit, service: &mut Service) -> Outcome {
    let mut question = Question::default();
    skb.load(
        scratch.packet.l4 + 8 + size_of::<Header>() as u32,
        &mut question,
    )?;
    scratch.key = question.as_tuple();
    if remote::token(exit, &scratch.wrapping, &scratch.key) != scratch.wrapping.header.token {
        return Err(Reason::GatewayForged.into());
    }
    if question.term > service.offer.term {
        (service.offer.term, service.offer.is_holder) = (question.term, 0);
    }
    let has_agent = liveness_socket::is_agent_alive(skb, duty::LOOP, FROZEN_AFTER_SECONDS);
    answer::turn_round(skb, scratch)?;
    let wrapping = &mut scratch.wrapping;
    (wrapping.header.kind, wrapping.header.port) = (kind::ANSWER, has_agent.into());
    wrapping.udp = [
        PORT.to_be(),
        scratch.target.destination_port.to_be(),
        (LEN as u16).to_be(),
        0,
    ];
    let sum = Sum::of::<{ size_of::<Offer>() / 4 }>(bytemuck::must_cast_ref(&service.offer))
        .plus(Sum::of::<4>(bytemuck::must_cast_ref(&wrapping.header)).word())
        .plus_address(byway_ebpf::address::Address(
            bytemuck::must_cast(wrapping.udp),
            0,
        ))
        .plus_pseudo_header(&scratch.target, LEN);
    // Zero would mean that there is no checksum.
    wrapping.udp[3] = match sum.field() {
        0 => u16::MAX,
        field => field,
    };
    answer::reshape(skb, &mut scratch.buffer, &scratch.target, ETHERNET_LEN, LEN)?;
    let l4 = skb.len() - LEN;
    skb.store_summed(l4, &wrapping.udp)?;
    skb.store_summed(l4 + 8, &wrapping.header)?;
    skb.store_summed(l4 + 8 + size_of::<Header>() as u32, &service.offer)?;
    skb.set_tag(tag::JUDGED);
    skb.redirect(wrapping.arrived_by, 0);
    Ok(())
}
