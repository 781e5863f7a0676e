//! What answers echo of a query beyond its question: the cookie, and the DO and CD bits.

use hickory_proto::rr::rdata::opt::{EdnsCode, EdnsOption};

use crate::scene::*;

const COOKIE: u16 = 10;
const CLIENT_SUBNET: u16 = 8;

fn option(code: u16, value: &[u8]) -> Vec<u8> {
    [
        &code.to_be_bytes(),
        &(value.len() as u16).to_be_bytes(),
        value,
    ]
    .concat()
}

fn cookie_of(reply: &Message) -> Option<&[u8]> {
    match reply.edns.as_ref()?.option(EdnsCode::Cookie)? {
        EdnsOption::Unknown(_, cookie) => Some(cookie),
        other => panic!("{other:?}"),
    }
}

fn with_wildcard(scene: Scene) -> Scene {
    scene.lab.dns.set_ttl(3600);
    scene.lab.dns.set("*.corp.example.com", &OTHER.both());
    scene
}

/// With `to`, every answer is byway's own.
fn wildcard_scene() -> Scene {
    let to = "to: other.corp.example.com";
    with_wildcard(Scene::new()).start(&[&format!("{}, {to}", corp_route())])
}

#[test]
fn c_ares_accepts_answers_after_its_server_has_sent_a_cookie() {
    let scene = with_wildcard(Scene::new()).start(&[&corp_route()]);
    let dns = &scene.lab.dns;
    dns.issue_cookies();
    // The first step of the search list reaches the server, and brings the cookie.
    let server = dns.address.ip();
    let options = "options ndots:5 timeout:1 attempts:2";
    scene.pod.set_resolv_conf(&format!(
        "search other.example\nnameserver {server}\n{options}\n"
    ));
    for (name, address) in [(GIT, PRIVATE), ("new.corp.example.com", OTHER)] {
        let found = Client::CAres.lookup(&scene.pod, name);
        assert!(dns.queries_for(&format!("{name}.other.example")) > 0);
        assert_eq!(found, set(address), "{name}");
        assert_through(&scene.exit, &scene.pod, &found, address);
    }
    scene.assert_no_leak();
}

#[test]
fn only_a_cookie_with_a_servers_part_is_echoed() {
    let scene = wildcard_scene();
    let bytes: Vec<u8> = (1..=41).collect();
    let subnet = option(CLIENT_SUBNET, &[0, 1, 24, 0, 10, 244, 0]);
    for (len, is_echoed) in [(8, false), (16, true), (17, true), (40, true), (41, false)] {
        // Names of odd and of even length, since that shifts the checksum.
        for (label, before) in [("a", &[][..]), ("ab", &subnet)] {
            let mut question = Question::new(&format!("{label}{len}.corp.example.com"), A);
            let options = [before, &option(COOKIE, &bytes[..len])].concat();
            question.edns = Some((1232, options));
            // The agent gives the first answer, and the kernel the others.
            for family in [V4, V4, V6] {
                let (arrived, reply) = scene.trace(&scene.pod, family, &question);
                assert!(!arrived, "{question:?} reached cluster DNS");
                assert_eq!(addresses_in(&reply), [OTHER.of(V4)].into());
                assert_eq!(
                    cookie_of(&reply),
                    is_echoed.then(|| &bytes[..len]),
                    "{reply}"
                );
            }
        }
    }
}

#[test]
fn the_do_and_cd_bits_are_echoed() {
    let scene = wildcard_scene();
    for (dnssec_ok, checking_disabled) in [(false, false), (true, false), (false, true)] {
        let name = format!("{dnssec_ok}-{checking_disabled}.corp.example.com");
        for answerer in ["the agent", "the kernel"] {
            let query = Question::new(&name, A).with_edns(1232).encode();
            let mut query = Message::from_vec(&query).unwrap();
            query.metadata.checking_disabled = checking_disabled;
            query.edns.as_mut().unwrap().set_dnssec_ok(dnssec_ok);
            let reply = scene.stub().exchange(&query.to_vec().unwrap());
            let flags = *reply.edns.as_ref().unwrap().flags();
            assert_eq!(
                (flags.dnssec_ok, reply.metadata.checking_disabled),
                (dnssec_ok, checking_disabled),
                "from {answerer}: {reply}"
            );
            assert!(!reply.metadata.authentic_data, "{reply}");
        }
    }
}
