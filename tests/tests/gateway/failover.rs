//! An exit that dies silently is found out by its probe.

use std::{io::ErrorKind, net::TcpListener};

use crate::support::*;

const PROBED_PORT: u16 = 22;

struct TwoExits {
    scene: Scene,
    spare: Exit,
    probed: TcpListener,
    _server: Server,
}

impl TwoExits {
    fn start(kind: ExitKind, probe: &str, route: &str) -> Self {
        let scene = Scene::new(Routed, kind);
        let spare = scene.lab.exit(Ethernet, "exit1");
        let probed = bind(
            &scene.exit.servers,
            Type::STREAM,
            PRIVATE.at(V4, PROBED_PORT),
        );
        probed.listen(128).unwrap();
        probed.set_nonblocking(true).unwrap();
        let config = config(&[route]).replace("exit0}", &format!("exit0, probe: '{probe}'}}"));
        Self {
            _server: Server::start(&spare.servers, PRIVATE, PORT),
            scene: scene.start(&config),
            probed: probed.into(),
            spare,
        }
    }

    fn with_backup(kind: ExitKind, probe: &str) -> Self {
        Self::start(
            kind,
            probe,
            &format!("match: {PRIVATE_RANGES}, via: [tunnel, spare]"),
        )
    }

    /// The link stays up, and nothing comes back.
    fn silence(&self) {
        self.scene.exit.router.nft(
            "table inet silence {
                chain forward { type filter hook forward priority filter; policy drop; }
            }",
        );
        self.wait_for("the exit is down", |exit| !exit.up);
    }

    fn revive(&self) {
        self.scene.exit.router.nft("delete table inet silence");
    }

    #[track_caller]
    fn wait_for(&self, what: &str, holds: impl Fn(&report::Exit) -> bool) -> report::Exit {
        wait_for(what, || {
            let mut exits = self.scene.byway.exits().into_iter();
            exits.find(|exit| exit.name == "tunnel" && holds(exit))
        })
    }

    #[track_caller]
    fn connect_by_spare(&self) -> Connection {
        through(&self.spare, &self.scene.pod, Tcp, PRIVATE.at(V4, PORT))
    }
}

fn tcp_probe() -> String {
    PRIVATE.at(V4, PROBED_PORT).to_string()
}

#[test]
fn traffic_moves_to_the_backup_and_back_and_only_dead_flows_are_cut() {
    let probes = [
        (WireGuard, tcp_probe()),
        (WireGuard, PRIVATE.v4.to_string()),
        (Ethernet, PRIVATE.v6.to_string()),
    ];
    std::thread::scope(|scope| {
        for (kind, probe) in &probes {
            scope.spawn(|| move_and_return(*kind, probe));
        }
    });
}

fn move_and_return(kind: ExitKind, probe: &str) {
    let two = TwoExits::with_backup(kind, probe);
    let scene = &two.scene;
    let [tcp4, udp4, tcp6, _] = scene.connect_all();

    two.silence();
    assert_reset_while_idle(&tcp4);
    assert_reset_while_idle(&tcp6);
    udp4.echo(100).unwrap();
    assert_eq!(scene.flow_of(&udp4).exit, "spare");
    let on_spare = two.connect_by_spare();
    let byway = &scene.byway;
    byway.wait_for_code_with("probe_failed", probe);

    two.revive();
    two.wait_for("the exit is trusted", |exit| exit.up && !exit.on_probation);
    scene.assert_carries(&scene.pod);
    on_spare.echo(100).unwrap();
    assert_eq!(scene.flow_of(&on_spare).exit, "spare");
    scene.assert_no_leak();
}

#[test]
fn an_exit_that_keeps_failing_gets_no_connection_back() {
    let two = TwoExits::with_backup(Ethernet, &tcp_probe());
    let (router, far) = (&two.scene.exit.router, two.scene.exit.far_device());
    for _ in 0..3 {
        router.ip(&format!("link set dev {far} down"));
        two.wait_for("the exit is down", |exit| !exit.up);
        two.connect_by_spare();
        router.ip(&format!("link set dev {far} up"));
        two.wait_for("the exit is returning", |exit| exit.on_probation);
        two.connect_by_spare();
    }
}

#[test]
fn with_no_healthy_exit_it_refuses_and_a_lone_exit_serves_as_soon_as_it_is_back() {
    let route = format!("match: {PRIVATE_RANGES}, via: tunnel");
    let two = TwoExits::start(WireGuard, &tcp_probe(), &route);
    two.silence();
    two.scene.assert_refuses();
    two.revive();
    assert!(two.wait_for("the exit is up", |exit| exit.up).on_probation);
    two.scene.assert_carries(&two.scene.pod);
    two.scene.assert_no_leak();
}

#[test]
fn with_no_healthy_exit_on_failure_may_send_it_direct() {
    let route = format!("match: {}, via: tunnel, onFailure: direct", list(PUBLIC));
    let two = TwoExits::start(WireGuard, &tcp_probe(), &route);
    two.silence();
    two.scene.assert_internet_works();
}

#[test]
fn a_new_agent_does_not_go_back_to_a_dead_exit() {
    let mut two = TwoExits::with_backup(WireGuard, &tcp_probe());
    two.silence();
    wait_until("the verdict is stored", || {
        let stored = std::fs::read_to_string(two.scene.byway.state_dir.join("exits.json"));
        stored.is_ok_and(|text| text.contains("its probe of"))
    });
    let arrived = arrivals(
        &two.scene.exit.router,
        PRIVATE,
        &format!("tcp dport {PORT}"),
    );
    two.scene.byway.kill();
    two.connect_by_spare();
    two.scene.byway.start();
    two.connect_by_spare();
    assert_eq!(arrived.packets(), 0);
}

#[test]
fn taking_a_wrong_probe_away_brings_the_exit_back() {
    let two = TwoExits::with_backup(WireGuard, &PRIVATE.at(V4, 1).to_string());
    two.wait_for("the probe is refused", |exit| {
        !exit.up && (exit.why_down.as_ref()).is_some_and(|it| it.contains("Connection refused"))
    });
    two.scene
        .byway
        .apply(&private_route("via: [tunnel, spare]"));
    two.scene.assert_carries(&two.scene.pod);
}

#[test]
fn the_probed_server_is_never_handed_a_connection() {
    let two = TwoExits::with_backup(Ethernet, &tcp_probe());
    let filter = format!("tcp dport {PROBED_PORT} tcp flags rst");
    let ended = arrivals(&two.scene.exit.servers, PRIVATE, &filter);
    wait_until("three probes have ended", || ended.packets() >= 3);
    let mut accepted = 0;
    while two.probed.accept().err().map(|it| it.kind()) != Some(ErrorKind::WouldBlock) {
        accepted += 1;
    }
    // The kernel sends the held-back packet by itself if the agent is kept waiting for long.
    assert!(accepted < ended.packets(), "{accepted} were accepted");
}

#[test]
fn a_ping_needs_cap_net_raw_and_an_agent_that_cannot_probe_keeps_the_last_verdict() {
    let mut two = TwoExits::with_backup(Ethernet, &PRIVATE.v4.to_string());
    two.scene.byway.stop();
    two.scene.byway.launcher = ["setpriv", "--bounding-set=-net_raw"]
        .map(String::from)
        .into();
    two.scene.byway.start();
    two.silence();

    let ping_sockets = |groups| two.scene.lab.node.sysctl("ipv4/ping_group_range", groups);
    let warns = || two.scene.byway.has_code("probe_not_sent");
    ping_sockets("1 0");
    wait_until("status names the capability", warns);
    two.connect_by_spare();
    ping_sockets("0 0");
    wait_until("it probes again", || !warns());
    two.connect_by_spare();

    ping_sockets("1 0");
    two.scene.byway.stop();
    two.scene.byway.launcher.clear();
    two.revive();
    two.scene.byway.start();
    let filter = "icmp type echo-request";
    let pings = Counter::new(&two.scene.exit.servers, filter);
    wait_until("a raw socket pings", || pings.packets() > 0);
    two.wait_for("the exit is up", |exit| exit.up);
}
