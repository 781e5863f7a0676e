//! When an exit counts as dead, and when it is trusted again.

use std::{collections::BTreeMap, time::Duration};

use byway_config::{Config, Exit, ExitKind};
use byway_core::{
    codes::{self, warning},
    endpoints::network::{Link, LinkAddress, Network},
    exits::{CheckResult, Environment, Exits, Health, HealthCheck, ProbeSchedule},
};

struct Node {
    config: Config,
    health: Health,
    now: Duration,
}

impl Node {
    fn new() -> Self {
        let exit = Exit {
            kind: ExitKind::Interface("wg0".into()),
            ..Exit::default()
        };
        let config = Config {
            exits: BTreeMap::from([("a".into(), exit)]),
            ..Config::default()
        };
        let mut health = Health::default();
        health.follow(&config.exits);
        Self {
            config,
            health,
            now: Duration::from_secs(1000),
        }
    }

    fn hear(&mut self, check: HealthCheck, trouble: Option<&str>) -> bool {
        let result = CheckResult {
            trouble: trouble.map(|it| warning(codes::PROBE_FAILED, it).with_fix("wait")),
            ..CheckResult::default()
        };
        self.health
            .hear("a", &self.config.exits["a"], check, result)
    }

    fn judge(&mut self) -> Exits {
        let address = LinkAddress {
            net: "10.0.0.2/32".parse().unwrap(),
            is_usable: true,
        };
        let link = Link {
            index: 7,
            name: "wg0".into(),
            is_up: true,
            addresses: vec![address],
            ..Link::default()
        };
        let network = Network {
            links: BTreeMap::from([(7, link)]),
            ..Network::default()
        };
        let env = Environment {
            network: &network,
            is_hooked: &|_| true,
            relay_port: None,
            now: self.now,
        };

        self.health.lapse(self.now);
        Exits::judge(&self.config, &mut self.health, &env)
    }

    fn state(&mut self) -> &'static str {
        match self.judge().up.values().next() {
            None => "down",
            Some(exit) if exit.is_held_down != 0 => "returning",
            Some(_) => "up",
        }
    }

    fn why_down(&mut self) -> String {
        assert_eq!(self.state(), "down");
        self.health.why_down("a").unwrap().text()
    }

    /// Fails, comes back, and returns the seconds until it is trusted.
    fn outage(&mut self) -> u64 {
        self.hear(HealthCheck::Probe, Some("silent"));
        assert_eq!(self.state(), "down");
        self.hear(HealthCheck::Probe, None);
        let back = self.now;
        while self.state() == "returning" {
            self.now += Duration::from_secs(1);
        }
        (self.now - back).as_secs()
    }
}

#[test]
fn each_relapse_doubles_the_wait_up_to_a_minute_and_a_quiet_minute_resets_it() {
    let mut node = Node::new();
    assert_eq!(node.state(), "up");
    assert_eq!([(); 6].map(|()| node.outage()), [5, 10, 20, 40, 60, 60]);
    node.now += Duration::from_secs(60);
    assert_eq!(node.outage(), 5);
}

#[test]
fn an_exit_that_comes_up_for_the_first_time_is_trusted_at_once() {
    let mut node = Node::new();
    assert_eq!(node.outage(), 0);
}

#[test]
fn every_check_must_agree_and_the_tunnels_reason_is_given() {
    let mut node = Node::new();
    node.hear(HealthCheck::Probe, Some("silent"));
    node.hear(HealthCheck::Tailscale, Some("logged out"));
    assert_eq!(node.why_down(), "logged out; wait");
    node.hear(HealthCheck::Tailscale, None);
    assert_eq!(node.why_down(), "silent; wait");
}

#[test]
fn a_result_for_an_earlier_definition_is_ignored() {
    let mut node = Node::new();
    let earlier = Exit {
        kind: ExitKind::Interface("wg1".into()),
        ..Exit::default()
    };
    let late = CheckResult {
        trouble: Some(warning(codes::PROBE_FAILED, "silent")),
        ..CheckResult::default()
    };
    assert!(!node.health.hear("a", &earlier, HealthCheck::Probe, late));
    assert_eq!(node.state(), "up");
}

#[test]
fn the_last_agents_result_stands_until_it_is_renewed_or_lapses() {
    for is_renewed in [true, false] {
        let mut node = Node::new();
        node.hear(HealthCheck::Tailscale, Some("logged out"));
        let stored = serde_json::to_string(&node.health).unwrap();
        node.health = serde_json::from_str::<Health>(&stored)
            .unwrap()
            .resume(node.now);
        node.health.follow(&node.config.exits);
        assert_eq!(node.state(), "down");
        if is_renewed {
            assert!(!node.hear(HealthCheck::Tailscale, Some("logged out")));
        }
        node.now += Duration::from_secs(10);
        assert_eq!(node.state(), if is_renewed { "down" } else { "up" });
    }
}

#[test]
fn a_first_failure_after_a_reboot_is_no_relapse() {
    let mut node = Node::new();
    let fail_and_recover = |node: &mut Node| {
        assert_eq!(node.state(), "up");
        node.hear(HealthCheck::Probe, Some("silent"));
        assert_eq!(node.state(), "down");
        node.hear(HealthCheck::Probe, None);
        assert_ne!(node.state(), "up");
        node.now += Duration::from_secs(5);
        assert_eq!(node.state(), "up");
    };
    node.now = Duration::from_secs(100_000);
    fail_and_recover(&mut node);
    node.now = Duration::from_secs(30);
    node.health = std::mem::take(&mut node.health).resume(node.now);
    fail_and_recover(&mut node);
}

#[test]
fn a_code_and_a_fix_are_stored_beside_the_text_that_earlier_releases_read() {
    let mut node = Node::new();
    node.hear(HealthCheck::Probe, Some("silent"));
    let text = node.why_down();
    let stored = serde_json::to_value(&node.health).unwrap();
    assert_eq!(stored["exits"]["a"]["why_down"], text);
    assert_eq!(
        stored["exits"]["a"]["testimonies"]["probe"]["trouble"],
        text
    );
    let read: Health = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(serde_json::to_value(&read).unwrap(), stored);
    assert_eq!(read.why_down("a").unwrap().fix.as_deref(), Some("wait"));
}

/// Probes as the agent does, and returns when the exit is first found dead, in milliseconds.
fn death(is_answered: impl Fn(u128) -> bool) -> Option<u128> {
    let (mut schedule, mut now) = (ProbeSchedule::default(), Duration::ZERO);
    while now < Duration::from_secs(60) {
        now = schedule.next_probe();
        schedule.asked(now);
        if schedule.is_dead(now) {
            return Some(now.as_millis());
        }
        if is_answered(now.as_millis()) {
            schedule.answered();
        }
    }
    None
}

#[test]
fn silence_is_found_within_three_seconds_and_a_gap_of_one_and_a_half_is_not() {
    assert_eq!(death(|at| at <= 10_000), Some(12_750));
    assert_eq!(death(|at| !(10_000..11_500).contains(&at)), None);
}

#[test]
fn an_agent_that_was_kept_from_asking_blames_nobody() {
    let mut schedule = ProbeSchedule::default();
    schedule.asked(Duration::ZERO);
    schedule.asked(Duration::from_secs(30));
    assert!(!schedule.is_dead(Duration::from_secs(30)));
}

#[test]
fn connections_wait_a_minute_for_an_exit_and_not_for_one_that_never_was_up() {
    let is_awaited = |node: &mut Node| node.judge().awaited.iter().any(|it| it.family == 0);
    let mut node = Node::new();
    node.hear(HealthCheck::Probe, Some("no answer"));
    assert!(!is_awaited(&mut node));
    for _ in 0..2 {
        node.hear(HealthCheck::Probe, None);
        assert!(!is_awaited(&mut node));
        node.hear(HealthCheck::Probe, Some("no answer"));
        for (seconds, is_still_awaited) in [(0, true), (60, true), (10, false), (1000, false)] {
            node.now += Duration::from_secs(seconds);
            assert_eq!(is_awaited(&mut node), is_still_awaited);
        }
    }
}

#[test]
fn a_login_that_completes_is_news_and_a_handshake_is_not() {
    let Node {
        config, mut health, ..
    } = Node::new();
    let mut hear = |login: &str, handshake| {
        let mut result = CheckResult::default();
        (result.facts.login, result.facts.last_handshake_at) =
            (Some(login.to_owned()), Some(handshake));
        health.hear("a", &config.exits["a"], HealthCheck::Tailscale, result)
    };
    hear("Starting", 1);
    assert!(hear("Running", 1));
    assert!(!hear("Running", 2));
}
