//! More new names than the agent has time or room for.

use std::{
    fs, hint, iter,
    net::{TcpListener, TcpStream},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use socket2::Type;

use crate::scene::*;

const QUOTA: usize = 4096;
/// After this the agent has its share again, so that the test ends on a busy machine too.
const LONGEST_STARVATION: Duration = Duration::from_secs(15);

#[test]
fn a_thousand_fresh_names_are_routed_before_they_are_heard_of() {
    const DIALLERS: usize = 25;
    let mut scene = Scene::new();
    scene.lab.dns.set_ttl(300);
    // Each has an address of its own, so no earlier name can have routed it.
    let names: Vec<_> = (0..1000u16)
        .map(|number| {
            let [high, low] = number.to_be_bytes();
            let (kind, address) = match number % 2 {
                0 => (A, IpAddr::from([100, 64, 16 + high, low])),
                _ => (AAAA, [0xfd7a, 0x115c, 0xa1e0, 1, 0, 0, 0, number].into()),
            };
            let name = format!("n{number}.corp.example.com");
            scene.lab.dns.set(&name, &[address]);
            (name, kind, address)
        })
        .collect();
    let listener = bind(&scene.exit.servers, Type::STREAM, ANY.at(V6, 443));
    listener.listen(2048).unwrap();
    scene = scene.start(&[&corp_route()]);
    scene.assert_routed(GIT, PRIVATE, &scene.exit);

    let (agent, pod) = (scene.byway.process().id(), &scene.pod);
    let dial = |(name, kind, address): &(String, RecordType, IpAddr)| {
        // A starved agent may fail a lookup. It may not answer ahead of the route.
        let found = wait_for(&format!("{name} resolves"), || {
            addresses_in(&insist(pod, name, *kind)).pop_first()
        });
        let outcome = TcpStream::connect_timeout(&(found, 443).into(), PATIENCE);
        assert_eq!(found, *address);
        outcome.unwrap_or_else(|error| panic!("{name}: {error}"));
    };
    while_starving(agent, || {
        thread::scope(|scope| {
            for share in names.chunks(names.len() / DIALLERS) {
                scope.spawn(|| pod.enter(|| share.iter().for_each(dial)));
            }
        });
    });

    let listener = TcpListener::from(listener);
    let accepted = listener.incoming().take(names.len());
    let reached = accepted.map(|it| it.unwrap().local_addr().unwrap().ip().to_canonical());
    let all: BTreeSet<_> = names.iter().map(|(.., address)| *address).collect();
    assert_eq!(reached.collect::<BTreeSet<_>>(), all);
    assert_eq!(retried_syns(pod), 0);
    scene.assert_no_leak();
}

/// Runs `job` while the agent, at the lowest priority, shares one core with a busy loop.
fn while_starving(agent: u32, job: impl FnOnce()) {
    let this = Pid::from_raw(0);
    let allowed = sched_getaffinity(this).unwrap();
    let core = (0..CpuSet::count()).find(|core| allowed.is_set(*core) == Ok(true));
    let mut one = CpuSet::new();
    one.set(core.unwrap()).unwrap();
    let schedule = |nice: &str, cores: &CpuSet| {
        for task in fs::read_dir(format!("/proc/{agent}/task")).unwrap() {
            let id = task.unwrap().file_name().into_string().unwrap();
            let mut renice = Command::new("renice");
            let done = renice
                .args([nice, "-p", &id])
                .output()
                .unwrap()
                .status
                .success()
                && sched_setaffinity(Pid::from_raw(id.parse().unwrap()), cores).is_ok();
            // Any thread but the first may have ended meanwhile.
            assert!(done || id != agent.to_string(), "cannot set nice {nice}");
        }
    };
    schedule("19", &one);
    let finished = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            sched_setaffinity(this, &one).unwrap();
            let start = Instant::now();
            while !finished.load(Ordering::Relaxed) && start.elapsed() < LONGEST_STARVATION {
                hint::spin_loop();
            }
            schedule("0", &allowed);
        });
        job();
        finished.store(true, Ordering::Relaxed);
    });
}

fn retried_syns(host: &Host) -> u64 {
    let table = host.read("/proc/thread-self/net/netstat");
    let mut rows = table.lines().map(str::split_whitespace);
    let mut counters = rows.next().unwrap().zip(rows.next().unwrap());
    let (_, count) = counters.find(|(name, _)| *name == "TCPSynRetrans").unwrap();
    count.parse().unwrap()
}

#[test]
fn a_flooding_pod_is_bounded_and_evicts_no_name() {
    let scene = Scene::new();
    let (flooder, second_flooder) = (scene.lab.pod(), scene.lab.pod());
    scene.lab.dns.set_ttl(300);
    scene.lab.dns.set("*.corp.example.com", &OTHER.both());
    let mut scene = scene.start(&[&corp_route()]);
    let (victims, flooders) = ("victim.corp.example.com", "early.corp.example.com");
    scene.assert_routed(victims, OTHER, &scene.exit);
    assert_eq!(stub(&flooder).resolve(flooders), set(OTHER));
    let memory = scene.agent_memory_mib();

    let mut random = fastrand::Rng::with_seed(53);
    let mut fresh = || format!("r{:x}.corp.example.com", random.u64(..));
    let mut flood = |socket: &Stub, count| {
        for _ in 0..count {
            socket.send(&Question::new(&fresh(), A).encode());
        }
    };

    // No faster than replies come, so that the names are really learned, until the quota is used.
    let socket = stub(&flooder);
    let is_full = (0..1000).any(|_| {
        flood(&socket, 32);
        let replies = iter::from_fn(|| socket.receive(Duration::from_secs(1))).take(32);
        let codes = replies.map(|it| Message::from_vec(&it).unwrap().metadata.response_code);
        codes.filter(|code| *code == ServFail).count() > 0 && scene.warns_of(&QUOTA.to_string())
    });
    assert!(is_full, "the quota was never reported");
    let refused = insist(&flooder, "one-more.corp.example.com", A);
    assert_eq!(refused.metadata.response_code, ServFail);
    flood(&socket, 20_000);
    scene.assert_routed("during.corp.example.com", OTHER, &scene.exit);
    // The others are the configured name, and the victim's two.
    scene.listed("during.corp.example.com");
    let listed = scene.byway.names().len();
    assert!((QUOTA / 2..=QUOTA + 3).contains(&listed), "{listed} names");

    // At full speed from a pod whose quota is whole, so that the flood reaches the resolver.
    flood(&stub(&second_flooder), 20_000);
    scene.assert_routed("after.corp.example.com", OTHER, &scene.exit);
    assert!(scene.byway.drops("dns_flood") > 0);
    assert_eq!(stub(&flooder).resolve(UNROUTED), set(PUBLIC));
    let grown = scene.agent_memory_mib().saturating_sub(memory);
    assert!(grown < 48, "the agent grew by {grown} MiB");

    // With no agent to learn them again, only names that the kernel kept can resolve.
    scene.byway.kill();
    scene.assert_routed(victims, OTHER, &scene.exit);
    assert_eq!(stub(&flooder).resolve(flooders), set(OTHER));
    scene.assert_no_leak();
}
