//! Gateways' deaths and other faults in a seeded order, under connections that must all survive.
//!
//! `BYWAY_FAULT_SEED` and `BYWAY_FAULT_SECONDS` work as in the `gateway` suite.

use std::{
    env,
    sync::Arc,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::{Duration, Instant},
};

use crate::scene::*;

#[derive(Clone, Copy, Debug)]
enum Fault {
    PowerCut,
    Partition,
    Drain,
    KillAgent,
    KillPodsAgent,
    RestartApiServer,
}

#[test]
fn no_connection_breaks_and_nothing_leaks() {
    use Fault::*;
    let setting = |name| env::var(name).ok().map(|it| it.parse::<u64>().expect(name));
    let mut random = fastrand::Rng::with_seed(setting("BYWAY_FAULT_SEED").unwrap_or(8));
    let (span, start) = (
        Duration::from_secs(setting("BYWAY_FAULT_SECONDS").unwrap_or(0)),
        Instant::now(),
    );
    let mut scene = Scene::floating(Routed);
    let exchanges = Arc::new(AtomicU64::new(0));
    let (mut idle, mut faults) = (
        Vec::new(),
        [
            PowerCut,
            PowerCut,
            Partition,
            Drain,
            KillAgent,
            KillPodsAgent,
            RestartApiServer,
        ],
    );
    let _busy = Family::BOTH.map(|family| {
        let (connection, exchanges) = (
            scene.pod.connect(Tcp, PUBLIC.at(family, PORT)).unwrap(),
            exchanges.clone(),
        );
        Worker::repeat(move || {
            connection.echo(20_000).expect("the busy connection");
            exchanges.fetch_add(1, Ordering::Relaxed);
            thread::sleep(Duration::from_millis(5));
        })
    });
    let goes_on = || {
        let goal = exchanges.load(Ordering::Relaxed) + 10;
        wait_until("the traffic goes on", || {
            exchanges.load(Ordering::Relaxed) >= goal
        });
    };
    let mut count = 0;
    while count == 0 || start.elapsed() < span {
        random.shuffle(&mut faults);
        for fault in faults {
            println!("{fault:?}");
            idle.extend(
                Family::BOTH.map(|family| scene.pod.connect(Tcp, PUBLIC.at(family, PORT)).unwrap()),
            );
            let holder = scene.holder();
            let name = scene.nodes[holder].name.clone();
            let moves =
                |scene: &Scene| wait_until("the address moves", || scene.holder() != holder);
            match fault {
                PowerCut => {
                    scene.cut_power(holder);
                    moves(&scene);
                    scene.power_on(holder);
                }
                Partition => {
                    scene.cut_off(holder);
                    moves(&scene);
                    scene.reconnect(holder);
                }
                Drain => {
                    scene.cluster.kubectl(&format!("cordon {name}"));
                    moves(&scene);
                    scene.cluster.kubectl(&format!("uncordon {name}"));
                }
                KillAgent | KillPodsAgent => {
                    let byway = &mut scene.nodes[if matches!(fault, KillAgent) {
                        holder
                    } else {
                        0
                    }]
                    .byway;
                    byway.kill();
                    goes_on();
                    byway.start();
                }
                RestartApiServer => {
                    scene.cluster.kill_api_server();
                    scene.cluster.start_api_server();
                }
            }
            scene.wait_until_sound();
            goes_on();
            assert_alive(&idle);
            idle.drain(..idle.len().saturating_sub(100));
            scene.assert_no_leak();
            count += 1;
        }
    }
    println!(
        "{count} faults, and {} exchanges",
        exchanges.load(Ordering::Relaxed)
    );
}
