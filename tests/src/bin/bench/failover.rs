//! How long after an exit's death new connections use its backup.

use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{Exit, ExitKind, Family, Lab, PATIENCE, Pod, Seen, Server, wait_until};
use socket2::Type;

use crate::edits::cell;

const PORT: u16 = 80;
const ATTEMPT: Duration = Duration::from_millis(2);
const SILENCE: &str = "table inet silence {
    chain forward { type filter hook forward priority filter; policy drop; }
}";

type Action<'a> = &'a dyn Fn();

pub fn measure(rounds: u16) -> String {
    let lab = Lab::default();
    let pod = lab.pod();
    let exits = ["first", "backup"].map(|name| lab.exit(ExitKind::Ethernet, name));
    let _servers = (exits.each_ref()).map(|exit| Server::start(&exit.servers, PRIVATE, PORT));
    let [first, _] = &exits;
    let server = PRIVATE.at(Family::V4, PORT);
    // Under a new name the exit is trusted at once, so no round waits for the last one's probation.
    let config = |name: &str| {
        format!(
            "exits: {{{name}: {{interface: first, probe: '{server}'}}, backup: {{interface: backup}}}}
routes: [{{match: {}, via: [{name}, backup]}}]",
            PRIVATE.v4
        )
    };
    let byway = lab.agent(&config("first"));

    let mut text =
        "| Until a new connection uses the backup, ms | Median (worst) |\n|---|--:|\n".to_owned();
    let link = |exit: &Exit, state: &str| {
        exit.router
            .ip(&format!("link set dev {} {state}", exit.far_device()))
    };
    let deaths: [(&str, Action, Action); 2] = [
        ("The link goes down", &|| link(first, "down"), &|| {
            link(first, "up")
        }),
        (
            "Silent death, with a TCP probe",
            &|| first.router.nft(SILENCE),
            &|| first.router.nft("delete table inet silence"),
        ),
    ];
    for (kind, (label, kill, revive)) in deaths.into_iter().enumerate() {
        let mut times = Vec::new();
        for round in 0..rounds {
            byway.apply(&config(&format!("first-{kind}-{round}")));
            wait_until("the first exit is in use", || {
                arrives_by(&pod, server).is_some_and(|host| host == first.servers.name())
            });
            // Deaths fall evenly between two probes.
            thread::sleep(Duration::from_secs(kind as u64) * u32::from(round) / u32::from(rounds));
            times.push(thread::scope(|scope| {
                let gap = scope.spawn(|| gap(&pod, server, first.servers.name()));
                thread::sleep(ATTEMPT * 10);
                kill();
                gap.join().expect("the client")
            }));
            revive();
            lab.node.wait_for_link("first");
        }
        text += &format!("| {label} | {} |\n", cell(times));
    }
    text + &format!(
        "\nPackets that left by the default route: {}\n",
        lab.leaked()
    )
}

/// From the last connection through the first exit to the first through another.
fn gap(pod: &Pod, server: SocketAddr, first: &str) -> Duration {
    let mut last = Instant::now();
    loop {
        match arrives_by(pod, server) {
            Some(host) if host == first => last = Instant::now(),
            Some(_) => return last.elapsed(),
            None => assert!(last.elapsed() < PATIENCE, "the backup was never used"),
        }
        thread::sleep(ATTEMPT);
    }
}

fn arrives_by(pod: &Pod, server: SocketAddr) -> Option<String> {
    let socket = pod.socket(Family::V4, Type::STREAM, None);
    socket.connect_timeout(&server.into(), ATTEMPT * 2).ok()?;
    socket.set_read_timeout(Some(ATTEMPT * 5)).ok()?;
    let mut greetings = serde_json::Deserializer::from_reader(TcpStream::from(socket)).into_iter();
    let seen: Seen = greetings.next()?.ok()?;
    Some(seen.host)
}
