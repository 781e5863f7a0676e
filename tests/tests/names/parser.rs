//! The kernel's reading of queries, tried with real packets. The resolver is a mirror, so a query
//! that passed untouched comes back as it was sent.

use std::time::Duration;

use fastrand::Rng;

use crate::scene::*;

const MIRROR: Dual = SERVICE.sibling(11);
/// On the wire, with each label's length and the root.
const LONGEST_NAME: usize = 255;
const WILDCARD: &str = "corp.example.com";
const EXCEPT_EXACT: &str = "www.corp.example.com";
const EXCEPT_BELOW: &str = "open.corp.example.com";

fn longest_exact() -> String {
    let label = "x".repeat(63);
    format!("{label}.{label}.{label}.{}.example.net", "y".repeat(49))
}

struct Rig {
    scene: Scene,
    stubs: [Stub; 2],
    floods: u64,
    _mirror: (Server, Pod),
}

impl Rig {
    fn new() -> Self {
        let scene = Scene::new();
        let mirror = scene.lab.pod();
        let server = Server::start(&mirror, mirror.address, 53);
        ClusterDns::expose(&scene.lab, MIRROR, &mirror);
        let scene = scene.start(&[&format!(
            r#"name: all, match: [{GIT}, {}, "*.{WILDCARD}"], to: {}, via: tunnel,
               except: [{EXCEPT_EXACT}, "*.{EXCEPT_BELOW}"]"#,
            longest_exact(),
            PRIVATE.v4
        )]);
        Self {
            stubs: Family::BOTH.map(|family| Stub::new(&scene.pod, MIRROR.at(family, 53))),
            scene,
            floods: 0,
            _mirror: (server, mirror),
        }
    }

    /// byway's well-formed answer, or `None` if the query passed unchanged. A query that was both
    /// answered and passed leaves a stray datagram, which fails the next one.
    fn send(&mut self, random: &mut Rng, query: &[u8]) -> Option<Message> {
        let stub = &self.stubs[random.usize(..2)];
        stub.send(query);
        let reply = eventually(|| {
            let reply = stub.receive(Duration::from_millis(250));
            // The only excuse for silence is a counted drop.
            if reply.is_none() && self.scene.byway.drops("dns_flood") > self.floods {
                self.floods += 1;
                stub.send(query);
            }
            reply
        });
        let reply = reply.unwrap_or_else(|| panic!("no reply to {}", query.escape_ascii()));
        (reply != query).then(|| Stub::check(query, &reply))
    }
}

#[test]
fn a_valid_query_is_answered_exactly_when_its_name_is_routed() {
    let (mut rig, mut random) = (Rig::new(), Rng::with_seed(1035));
    let mut answered = 0;
    for _ in 0..4000 {
        let question = random_question(&mut random);
        let reply = rig.send(&mut random, &question.encode());
        let is_ours = ![RecordType::TXT, RecordType::MX].contains(&question.kind);
        let expected = is_ours && is_routed(&question.labels);
        assert_eq!(reply.is_some(), expected, "answered? {question:?}");
        let Some(reply) = reply else { continue };
        answered += 1;
        assert_eq!(reply.metadata.response_code, NoError, "{question:?}");
        assert_eq!(
            reply.edns.is_some(),
            question.edns.is_some(),
            "{question:?}"
        );
        let addresses = (question.kind == A).then_some(PRIVATE.of(V4));
        assert_eq!(
            addresses_in(&reply),
            addresses.into_iter().collect(),
            "{question:?}"
        );
    }
    assert!(
        (500..3500).contains(&answered),
        "a lopsided sample: {answered}"
    );
}

#[test]
fn a_mangled_query_is_answered_well_or_passed_unchanged() {
    let (mut rig, mut random) = (Rig::new(), Rng::with_seed(6891));
    let memory = rig.scene.agent_memory_mib();
    let mut answered = 0;
    for _ in 0..30_000 {
        let mut question = random_question(&mut random);
        // Most start from names that the kernel knows, so that the agent is not what is measured.
        if random.u8(..10) > 0 {
            let known = [GIT, "known.corp.example.com", &longest_exact(), UNROUTED];
            question.labels = labels(known[[0, 0, 0, 1, 2, 2, 3, 3][random.usize(..8)]]);
        }
        let mut query = question.encode();
        for _ in 0..random.u8(1..=3) {
            mangle(&mut random, &mut query);
        }
        // The mirror would turn this one into a server's response, which byway checks too.
        if query.get(2).is_some_and(|flags| flags & 0xf8 == 0x80) {
            continue;
        }
        if let Some(reply) = rig.send(&mut random, &query) {
            answered += 1;
            let shown = query.escape_ascii();
            assert_eq!(query[2] & 0xf8, 0, "not a standard query: {shown}");
            let asked = reply.queries[0].name().iter();
            let asked: Vec<_> = asked.map(|it| String::from_utf8_lossy(it).into()).collect();
            assert!(is_routed(&asked), "not a routed name: {shown}");
            assert!(addresses_in(&reply).is_subset(&set(PRIVATE)), "{shown}");
        }
    }
    assert!(
        (100..29_000).contains(&answered),
        "a lopsided sample: {answered}"
    );

    let scene = &mut rig.scene;
    assert!(scene.byway.is_ready());
    let grown = scene.agent_memory_mib().saturating_sub(memory);
    assert!(grown < 32, "the agent grew by {grown} MiB");
    let found = addresses_in(&insist(&scene.pod, GIT, A));
    assert_through(&scene.exit, &scene.pod, &found, PRIVATE);
    scene.assert_no_leak();
}

/// The model.
fn is_routed(name: &[String]) -> bool {
    let name: Vec<_> = name.iter().map(|it| it.to_ascii_lowercase()).collect();
    let is = |other: &str| name == labels(other);
    let is_below = |other: &str| name.ends_with(&labels(other)) && !is(other);
    is(GIT)
        || is(&longest_exact())
        || is_below(WILDCARD) && !is(EXCEPT_EXACT) && !is_below(EXCEPT_BELOW)
}

fn labels(name: &str) -> Vec<String> {
    name.split('.').map(str::to_owned).collect()
}

fn random_question(random: &mut Rng) -> Question {
    use RecordType::{HTTPS, MX, TXT};
    let cookie = [&[0, 10, 0, 8], &random.u64(..).to_be_bytes()[..]].concat();
    let options = if random.bool() { cookie } else { Vec::new() };
    Question {
        labels: random_name(random),
        kind: random
            .choice([A, A, A, A, AAAA, AAAA, HTTPS, TXT, MX])
            .unwrap(),
        edns: random.bool().then(|| (random.u16(512..=4096), options)),
    }
}

/// A configured name, one below it, or a near miss.
fn random_name(random: &mut Rng) -> Vec<String> {
    let longest = longest_exact();
    let stems = [
        GIT,
        GIT,
        WILDCARD,
        WILDCARD,
        EXCEPT_EXACT,
        EXCEPT_BELOW,
        &longest,
        "com",
    ];
    let mut name = labels(random.choice(stems).unwrap());
    let place = random.usize(..name.len());
    match random.u8(..12) {
        0 => name[place].replace_range(..1, "0"),
        1 if name.len() > 1 => drop(name.remove(place)),
        // The same text, and another name: a dot inside a label.
        2 if place > 0 && name[place - 1].len() + name[place].len() < 63 => {
            let second = name.remove(place);
            name[place - 1] += &format!(".{second}");
        }
        3 if room(&name) >= 4 => name.push("org".into()),
        _ => {}
    }
    let (count, widest) = random
        .choice([(0, 1), (0, 1), (1, 63), (3, 10), (9, 63), (127, 1)])
        .unwrap();
    for _ in 0..count {
        if room(&name) >= 2 {
            let length = random.usize(1..=widest).min(room(&name) - 1);
            let letter = |_| char::from(*random.choice(b"abcxyz0189-_").unwrap());
            name.insert(0, (0..length).map(letter).collect());
        }
    }
    let mut vary = |letter: char| match random.bool() {
        true => letter.to_ascii_uppercase(),
        false => letter,
    };
    let varied = name
        .iter()
        .map(|label| label.chars().map(&mut vary).collect());
    varied.collect()
}

fn room(name: &[String]) -> usize {
    LONGEST_NAME - 1 - name.iter().map(|label| 1 + label.len()).sum::<usize>()
}

fn mangle(random: &mut Rng, query: &mut Vec<u8>) {
    // Label lengths and their limits, pointers, and bytes that case folding could mistake.
    const ODD: &[u8] = b"\x00\x01\x0e\x3f\x40\x7f\x80\xbf\xc0\xe7\xff.*@[`{ \\\n";
    if query.len() <= 12 {
        return query.push(random.u8(..));
    }
    let place = random.usize(12..query.len());
    match random.u8(..10) {
        0 => query.truncate(random.usize(..query.len())),
        1 => drop(query.splice(place..=place, [0xc0, random.u8(..)])),
        2 => drop(query.splice(12..12, [0xc0, 12])),
        3 => query[random.usize(4..12)] = random.choice([0, 1, 2, 255]).unwrap(),
        4 => query[random.usize(2..4)] ^= 1 << random.u8(..8),
        5 => query[place] = *random.choice(ODD).unwrap(),
        6 => query[place] ^= 1 << random.u8(..8),
        7 => _ = query.remove(place),
        8 => query.extend((0..random.usize(1..300)).map(|_| random.u8(..))),
        // Often past the longest name that there is.
        _ => drop(query.splice(12..12, b"\x01a".repeat(random.usize(100..140)))),
    }
}
