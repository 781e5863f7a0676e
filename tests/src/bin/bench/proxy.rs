//! byway's relay beside redsocks, through Squid and through Dante.

use std::time::{Duration, Instant};

use byway_tests::lab::usage::processor_time;

use crate::idle;
use crate::load::Measure;
use crate::relays::{Contender, Proxy, Relay};
use crate::table::{median, ratio, with_commas};
use crate::turns::{Pace, TURNS, fresh_port};

const RELAYS: [Relay; 2] = [Relay::Byway, Relay::Redsocks];
const HEADINGS: &str = "New connections/s | TCP Gb/s | Relay's CPU, ms/GB |\n|---|---|--:|--:|--:|";

/// For each heading, one figure per round.
type Samples = [Vec<f64>; 3];

pub fn measure(Pace { rounds, span }: Pace, idle_connections: u16) -> String {
    eprintln!("==> Building a lab for each relay and proxy");
    let groups =
        [Proxy::Squid, Proxy::Dante].map(|proxy| RELAYS.map(|it| Contender::new(it, proxy)));

    // First, while no relay has freed memory that it could use again.
    eprintln!("==> Opening idle connections");
    let [byway, redsocks] = &groups[0];
    let over_tls = Contender::new(Relay::Byway, Proxy::SquidOverTls);
    let memory = idle::measure(
        &[byway, redsocks, &over_tls],
        fresh_port(),
        idle_connections,
    );
    drop(over_tls);

    let mut medians = format!("| Proxy | Relay | {HEADINGS}\n");
    let mut ratios = format!("| Proxy | byway against | {HEADINGS}\n");
    for group in &groups {
        eprintln!("==> {rounds} rounds through {}", group[0].proxy.name());
        // A proxy opens so few connections that a turn must be longer than usual.
        let samples = take_turns(group, u32::from(rounds) * TURNS, span / 3);
        for (index, (contender, own)) in group.iter().zip(&samples).enumerate() {
            let [rate, speed, cost] = own.each_ref().map(|it| median(it));
            let (label, rate) = (contender.label(), with_commas(rate.round() as u64));
            medians += &format!("| {label} | {rate} | {speed:.2} | {cost:.0} |\n");
            if index > 0 {
                let cells = [0, 1, 2].map(|column| ratio(&samples[0][column], &own[column]));
                ratios += &format!("| {label} | {} |\n", cells.join(" | "));
            }
        }
    }
    [medians, ratios, memory].join("\n")
}

/// Round 0 warms up.
fn take_turns(group: &[Contender; 2], rounds: u32, span: Duration) -> [Samples; 2] {
    let mut samples: [Samples; 2] = Default::default();
    for round in 0..=rounds {
        for measure in [Measure::Connections, Measure::Throughput] {
            let port = fresh_port();
            for turn in 0..group.len() {
                let index = (turn + round as usize) % group.len();
                let (contender, [rates, speeds, costs]) = (&group[index], &mut samples[index]);
                let (start, used) = (Instant::now(), processor_time(contender.process));
                let rate = measure.rate(&contender.path, port, span);
                let share = processor_time(contender.process)
                    .saturating_sub(used)
                    .div_duration_f64(start.elapsed());
                match measure {
                    _ if round == 0 => {}
                    Measure::Throughput => {
                        speeds.push(rate);
                        costs.push(share * 1000.0 / (rate / 8.0));
                    }
                    _ => rates.push(rate),
                }
            }
        }
    }
    samples
}
