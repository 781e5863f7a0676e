//! Files as people type them give the same result as clean ones.

use byway_config::{Destination, Host, OnFailure, Via};

use super::*;

const CLEAN: &str = "\
routes:
  - match: [git.example.com, 100.64.0.7/32]
    ports: [22, 443/tcp]
    via: [t]
";

#[test]
fn every_field_is_read() {
    let loaded = read(
        "cluster: [10.96.0.0/12, 10.0.0.0/20]
routes:
  - name: git
    match: [git.example.com, 100.64.0.0/10, 'FD7A:115C:A1E0::/48']
    except: 100.64.9.0/24
    ports: [22, 8000-8100/udp]
    from: {cidrs: 10.244.1.0/24, host: true}
    to: '[fd7a::9]:2222'
    via: [u, t]
    onFailure: direct",
    );
    fn shown(items: &[impl ToString]) -> Vec<String> {
        items.iter().map(ToString::to_string).collect()
    }
    assert_eq!(errors(&loaded), [""; 0]);
    assert_eq!(
        shown(&loaded.config.cluster),
        ["10.0.0.0/20", "10.96.0.0/12"]
    );
    assert_eq!(loaded.config.exits["u"].device().unwrap(), "tun1");
    let route = &loaded.config.routes[0];
    assert_eq!(
        (&*route.id, &*route.name, route.place.line),
        ("f/git", "git", Some(3))
    );
    assert_eq!(
        shown(&route.matches),
        ["git.example.com", "100.64.0.0/10", "fd7a:115c:a1e0::/48"]
    );
    assert_eq!(shown(&route.except), ["100.64.9.0/24"]);
    assert_eq!(shown(&route.ports), ["22", "8000-8100/udp"]);
    assert_eq!(shown(&route.from.cidrs), ["10.244.1.0/24"]);
    assert_eq!(route.from.host, Host::Also);
    assert_eq!(route.to.as_ref().unwrap().to_string(), "[fd7a::9]:2222");
    assert_eq!(route.via, Via::Exits(vec!["u".into(), "t".into()]));
    assert_eq!(route.on_failure, OnFailure::Direct);
}

#[test]
fn other_spellings_give_the_same_result() {
    let json = r#"{"routes":[{"match":["git.example.com","100.64.0.7\/32"],"ports":[22,"443/tcp"],"via":"t","to":null}]}"#;
    let spellings = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', " \t\n"),
        format!("\u{feff}{CLEAN}"),
        json.to_owned(),
        json.replace(':', ":\t").replace('[', "[\n\t"),
        format!("# \u{201c}a\u{a0}note\u{201d}\n%YAML 1.2\n---\n{CLEAN}...\n---\n--- # empty\n"),
        format!(
            "exits:\ncluster: ~\nroutes: []\n---\n\u{feff}{CLEAN}    except:\n    name:\n  -\n"
        ),
        CLEAN.replace("git.example.com", "GIT.Example.COM."),
        CLEAN.replace("git.example.com", "' git.example.com ', git.example.com."),
        CLEAN.replace("/32", ""),
        CLEAN.replace("22, 443/tcp", "'22', \"443/TCP\""),
        CLEAN.replace("22,", "!!str 22,"),
        CLEAN.replace("[t]", "t"),
        CLEAN.replace("  - ", "    "),
        CLEAN.replace("via: [t]", "<<: [{via: t, ports: 80}, {via: u}]"),
        CLEAN.replace(
            "via: [t]",
            "door: &off false\n    from: {host: *off}\n    via: t",
        ),
        format!("{CLEAN}    mode: enforce\n    address: real\n    door: no\n    onFailure: Reject"),
        format!("{CLEAN}exits: {{t: {{interface: tun0, exclusive: false}}}}"),
    ];
    let expected = without_places(read(CLEAN).config);
    assert_eq!(
        standings(&read(CLEAN)),
        [("f/git.example.com", Standing::Current)]
    );
    for text in spellings {
        let loaded = read(&text);
        assert_eq!(loaded.problems, [], "{text}");
        assert_eq!(without_places(loaded.config), expected, "{text}");
    }
}

#[test]
fn names_become_what_a_dns_query_holds() {
    for (written, queried) in [
        ("Bücher.example", "xn--bcher-kva.example"),
        ("bu\u{308}cher.example.", "xn--bcher-kva.example"),
        ("例え。テスト", "xn--r8jz45g.xn--zckzah"),
        ("_ldap._tcp.example.com", "_ldap._tcp.example.com"),
        ("r3---sn-a.example.com", "r3---sn-a.example.com"),
        ("10.0.0.1.nip.io", "10.0.0.1.nip.io"),
        ("git", "git"),
    ] {
        let loaded = read(&routes(&[&format!("match: {written}, via: t")]));
        assert_eq!(
            loaded.config.routes[0].matches,
            [Destination::Name(queried.into())]
        );
    }
}

#[test]
fn an_exit_may_be_called_what_yaml_takes_for_a_boolean() {
    let loaded = read("exits: {no: {interface: 010}}\nroutes: {match: a.example, via: no}");
    assert_eq!(loaded.problems, []);
    assert_eq!(loaded.config.exits["no"].device().unwrap(), "010");
}

#[test]
fn json_escapes_are_decoded() {
    let loaded = read(
        r#"{"routes": {"name": "\ud83d\ude00 \\ud83d\u00e9", "match": "a.example", "via": "t"}}"#,
    );
    assert_eq!(loaded.config.routes[0].name, "😀 \\ud83dé");
}
