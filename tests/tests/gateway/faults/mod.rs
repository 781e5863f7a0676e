//! Faults in a seeded order, under checked traffic.
//!
//! `BYWAY_FAULT_SEED` gives another order, and `BYWAY_FAULT_SECONDS` makes the run last that long.
//! The agent is killed only in the first half, so that in the second a leak has time to show.

mod traffic;
mod usage;

use std::{
    env, fs, thread,
    time::{Duration, Instant},
};

use byway_tests::kube::Cluster;

use self::traffic::Checked;
use crate::support::{
    tcx::{Direction, Hook},
    usage::private_kib,
    *,
};

/// What the allocator may keep of memory that was freed.
const SLACK_KIB: u64 = 2048;
/// After a restart of the API server, this many may still be waiting to connect again.
const WATCHES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Edit,
    StrayResets,
    RestartApiServer,
    RecreateTunnel,
    RecreatePod,
    RemovePodHooks,
    RemoveExitHooks,
    RemoveUplinkHooks,
    RemovePins,
    KillInEdit,
    KillInStart,
    KillAndRecreate,
    Rollout,
    Reboot,
}

const FAULTS: [Fault; 10] = {
    use Fault::*;
    [
        Edit,
        Edit,
        StrayResets,
        RemovePins,
        RestartApiServer,
        RecreateTunnel,
        RecreatePod,
        RemovePodHooks,
        RemoveExitHooks,
        RemoveUplinkHooks,
    ]
};
const KILLS: [Fault; 5] = [
    Fault::Rollout,
    Fault::Reboot,
    Fault::KillInEdit,
    Fault::KillInStart,
    Fault::KillAndRecreate,
];

struct Run {
    scene: Scene,
    cluster: Cluster,
    /// The pod that is recreated.
    fickle: Pod,
    random: fastrand::Rng,
    slowest_repair: Duration,
    faults: u32,
    checked_bytes: u64,
    generation: u32,
}

#[test]
fn a_seeded_run_corrupts_nothing_leaks_nothing_and_leaves_nothing() {
    let setting = |name| env::var(name).ok().map(|it| it.parse::<u64>().expect(name));
    let seed = setting("BYWAY_FAULT_SEED").unwrap_or(8);
    let half = Duration::from_secs(setting("BYWAY_FAULT_SECONDS").unwrap_or(0)) / 2;
    println!("seed {seed}");
    let mut run = Run::start(seed);
    let mut before = usage::counts(&mut run.scene);

    run.repeat(&[&FAULTS[..], &KILLS].concat(), half);
    // A fresh agent makes some things only at their first use.
    run.repeat(
        &[Fault::Edit, Fault::RecreateTunnel, Fault::RecreatePod],
        Duration::ZERO,
    );
    let at_rest = run.come_to_rest();
    before.insert("other descriptors", at_rest["other descriptors"]);
    before.insert("sockets", at_rest["sockets"] + WATCHES);
    let memory = private_kib(run.scene.byway.process().id());
    run.repeat(&FAULTS, half);
    run.come_to_rest();
    let mut after = usage::Counts::new();
    let has_not_grown = eventually(|| {
        after = usage::counts(&mut run.scene);
        after
            .iter()
            .all(|(what, count)| *count <= before[what])
            .then_some(())
    });
    assert!(has_not_grown.is_some(), "from {before:?}\nto {after:?}");
    let memory_after = private_kib(run.scene.byway.process().id());
    assert!(
        memory_after <= memory + SLACK_KIB,
        "from {memory} KiB to {memory_after}"
    );
    for host in [&run.scene.exit.servers, &*run.scene.pod, &*run.fickle] {
        let errors = host.run("nstat --ignore --noupdate *CsumErrors");
        assert!(!errors.contains("CsumErrors"), "{}: {errors}", host.name());
    }
    // A short run shares its machine with other tests.
    assert!(
        half.is_zero() || run.slowest_repair < Duration::from_secs(2),
        "{:?}",
        run.slowest_repair
    );
    println!(
        "{} faults, {} MB checked, the slowest repair of a hook {:.2?}, memory from {memory} to {memory_after} KiB, {after:?}",
        run.faults,
        run.checked_bytes / 1_000_000,
        run.slowest_repair
    );
}

impl Run {
    fn start(seed: u64) -> Self {
        let mut scene = Scene::new(Routed, WireGuard);
        let (cluster, fickle) = (Cluster::start(&scene.lab), scene.lab.pod());
        scene.exit.servers.disable_offloads("eth0");
        // The server soon sends late packets on a connection whose reset it has missed.
        for (key, value) in [("time", "1"), ("intvl", "1"), ("probes", "5")] {
            scene
                .exit
                .servers
                .sysctl(&format!("ipv4/tcp_keepalive_{key}"), value);
        }
        // Lost fragments draw errors. The pod's then come after the flow's end, and the node's before
        // a reboot, which would empty its queues.
        for (host, seconds) in [(&*scene.pod, "6"), (&scene.lab.node, "1")] {
            host.sysctl("ipv4/ipfrag_time", seconds);
            host.sysctl("ipv6/ip6frag_time", seconds);
        }
        scene.byway = cluster.byway(&scene.lab, "default");
        let mut scene = scene.flags(&["--udp-idle=4", "--tcp-idle=4", "--max-flows=4096"]);
        cluster.apply_routes("default", "routes", &[("routes", &routes(&[]))]);
        scene.byway.start();
        scene.byway.wait_for_pod(&scene.pod);
        scene.byway.wait_for_pod(&fickle);
        Self {
            scene,
            cluster,
            fickle,
            random: fastrand::Rng::with_seed(seed),
            slowest_repair: Duration::ZERO,
            faults: 0,
            checked_bytes: 0,
            generation: 1,
        }
    }

    /// Each of `faults` once, and again until `span` is over.
    fn repeat(&mut self, faults: &[Fault], span: Duration) {
        let (start, mut faults) = (Instant::now(), faults.to_vec());
        loop {
            self.random.shuffle(&mut faults);
            faults.iter().for_each(|fault| self.undergo(*fault));
            if start.elapsed() >= span {
                return;
            }
        }
    }

    fn undergo(&mut self, fault: Fault) {
        use Fault::*;
        println!("{fault:?}");
        if fault == Reboot {
            self.reboot();
        }
        let senders = [&self.scene.pod, &self.fickle];
        let loads = senders
            .into_iter()
            .flat_map(|pod| families_and_transports().map(|it| (pod, it)));
        let loads: Vec<Checked> = loads
            .map(|(pod, (family, transport))| {
                Checked::start(
                    pod,
                    transport,
                    PRIVATE.at(family, PORT),
                    self.random.u64(..),
                )
            })
            .collect();
        loads.iter().for_each(Checked::advance);
        let is_harmless = matches!(
            fault,
            Edit | StrayResets
                | RemovePins
                | RestartApiServer
                | RecreatePod
                | KillInEdit
                | KillInStart
                | Rollout
        );
        let unbroken =
            is_harmless.then(|| load::Load::numbered_stream(&self.scene.connect(V4, Udp)));

        self.cause(fault);
        loads.iter().for_each(Checked::advance);
        unbroken.inspect(load::Load::advance);
        self.checked_bytes += loads.iter().map(Checked::bytes).sum::<u64>();
        self.faults += 1;
        drop(loads);
        self.scene.assert_no_leak();
    }

    fn cause(&mut self, fault: Fault) {
        match fault {
            Fault::Edit => {
                let before = self.scene.byway.status().revision;
                self.edit();
                wait_until("the edit is in force", || {
                    self.scene.byway.status().revision > before
                });
            }
            Fault::StrayResets => {
                let (scene, family) = (&self.scene, Family::BOTH[self.random.usize(..2)]);
                let connection = scene.connect(family, Tcp);
                send_stray_resets(&scene.pod, &scene.exit.servers, &connection);
                connection.echo(100).unwrap();
                assert_eq!(scene.flow_of(&connection).state, "open");
            }
            Fault::RemovePins => {
                let (node, pins) = (&self.scene.lab.node, &self.scene.byway.pin_dir.clone());
                let links =
                    || node.enter(|| fs::read_dir(pins.join("links")).map_or(0, Iterator::count));
                let before = links();
                self.scene.byway.process().freeze();
                node.run(&format!("rm -r {}", pins.display()));
                self.scene.byway.process().thaw();
                wait_until("the pins are back", || links() == before);
            }
            Fault::RestartApiServer => {
                self.cluster.kill_api_server();
                self.cluster.start_api_server();
            }
            Fault::RecreateTunnel => {
                self.scene.exit.delete();
                self.scene.exit.create();
            }
            Fault::RecreatePod => {
                self.fickle.unplug();
                self.fickle.plug();
            }
            Fault::RemovePodHooks => self.remove_hooks(&self.scene.pod.interface.clone()),
            Fault::RemoveExitHooks => self.remove_hooks("exit0"),
            Fault::RemoveUplinkHooks => self.remove_hooks("eth0"),
            Fault::KillInEdit => {
                self.edit();
                self.pause(Duration::from_millis(20));
                self.scene.byway.kill();
                self.scene.byway.start();
            }
            Fault::KillInStart => {
                self.scene.byway.kill();
                let began = Instant::now();
                self.scene.byway.start();
                let whole_start = began.elapsed();
                self.scene.byway.kill();
                let starting = self.scene.byway.spawn_agent();
                self.pause(whole_start);
                drop(starting);
                self.scene.byway.start();
            }
            Fault::Rollout => {
                self.generation += 1;
                let byway = &mut self.scene.byway;
                byway.flags.retain(|it| !it.starts_with("--generation"));
                byway
                    .flags
                    .push(format!("--generation={}", self.generation));
                assert!(byway.roll_out().terminate().success());
            }
            // No connection outlasts one, so the traffic starts after it.
            Fault::Reboot => {}
            Fault::KillAndRecreate => {
                self.scene.byway.kill();
                self.cause(Fault::RecreateTunnel);
                self.cause(Fault::RecreatePod);
                self.scene.byway.start();
            }
        }
    }

    fn reboot(&mut self) {
        for pod in [&self.scene.pod, &self.fickle] {
            wait_until("the pod's connections have ended", || {
                pod.run("ss -Htn").is_empty()
            });
        }
        // byway would not remember them, so only the uplink's hook could keep the node's resets in.
        wait_until("the server's connections have ended", || {
            let listing = "ss -Htn exclude listening exclude time-wait";
            self.scene.exit.servers.run(listing).is_empty()
        });
        // Pods send nothing until the routes are in force. `tests/node` has the plugin that sees to that.
        let (node, data) = (self.scene.lab.node.clone(), &self.scene.byway.data_dir);
        wait_until("the routes are on the disk", || {
            data.join("last-good.json").exists()
        });
        self.cluster.kill_api_server();
        firewall(&node, "forward", PRIVATE, "drop");
        self.scene.byway.lose_memory();
        node.run("conntrack --flush");
        let agent = self.scene.byway.spawn_agent();
        let hook = Hook::new(&node, "eth0", Direction::Egress);
        wait_until("the routes are back", || {
            self.scene.byway.status().running
                && self.scene.byway.status().revision > 0
                && hook.programs().unwrap().len() == 1
        });
        node.nft("delete table inet firewall");
        self.scene.assert_carries(&self.scene.pod);
        self.cluster.start_api_server();
        self.scene.byway.adopt(agent);
    }

    /// It picks the moment of a fault, and waits for nothing.
    fn pause(&mut self, most: Duration) {
        thread::sleep(most.mul_f64(self.random.f64()));
    }

    /// Other routes come and go, and each leads the traffic into the same exit.
    fn edit(&mut self) {
        let (tag, lengths) = (self.random.u32(..), 0..self.random.u8(1..20));
        let route = |number: u8| {
            let net = ipnet::Ipv4Net::new(PRIVATE.v4, self.random.u8(17..=32))
                .unwrap()
                .trunc();
            let from =
                ["", ", from: {cidrs: 10.244.1.0/24}", ", ports: 1-1000"][self.random.usize(..3)];
            format!("name: r{tag}-{number}, match: {net}, via: tunnel{from}")
        };
        let text = routes(&Vec::from_iter(lengths.map(route)));
        self.cluster
            .apply_routes("default", "routes", &[("routes", &text)]);
    }

    fn remove_hooks(&mut self, device: &str) {
        let hooks = [Direction::Ingress, Direction::Egress]
            .map(|it| Hook::new(&self.scene.lab.node, device, it));
        let removed = Instant::now();
        hooks.iter().for_each(Hook::detach_links);
        wait_until("the hooks are back", || {
            hooks.iter().all(|it| it.programs().unwrap().len() == 1)
        });
        self.slowest_repair = self.slowest_repair.max(removed.elapsed());
    }

    /// With the first routes, and no flow.
    fn come_to_rest(&mut self) -> usage::Counts {
        let before = self.scene.byway.status().revision;
        self.cluster
            .apply_routes("default", "routes", &[("routes", &routes(&[]))]);
        wait_until("the edit is in force", || {
            self.scene.byway.status().revision > before
        });
        wait_for("every flow has been freed", || {
            let counts = usage::counts(&mut self.scene);
            (counts["flows/FLOW_INDEX"] + counts["senders with flows"] == 0).then_some(counts)
        })
    }
}

fn routes(more: &[String]) -> String {
    let private = format!("name: private, match: {PRIVATE_RANGES}, via: tunnel");
    config(&Vec::from_iter(
        more.iter().chain([&private]).map(String::as_str),
    ))
}
