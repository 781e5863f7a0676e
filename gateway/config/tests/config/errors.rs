//! An error names the place, the cause and the fix, and spoils only its own entry.

use super::*;

/// Checks that `fields`, from line 3 on, break their route and spare its neighbour.
#[track_caller]
fn assert_breaks(fields: &str, part: &str) {
    let loaded = read(&format!(
        "routes:\n  - {{match: good.example, via: t}}\n  - {}\n",
        fields.replace('\n', "\n    ")
    ));
    assert_error(&loaded, part);
    let mut current = standings(&loaded);
    current.retain(|(_, standing)| *standing == Standing::Current);
    assert_eq!(current, [("f/good.example", Standing::Current)], "{fields}");
}

#[test]
fn a_misspelt_field_gets_one_error_with_its_place() {
    let loaded = fresh(&[
        exits(),
        key(
            "git",
            "r.yaml",
            "cluster:\r\n---\r\nroutes:\r\n  - via: t\r\n    mtach: a.example",
        ),
    ]);
    assert_eq!(
        errors(&loaded),
        [
            "error: ConfigMap byway/git, key r.yaml, line 5: unknown field `mtach`, did you mean `match`?"
        ]
    );
}

#[test]
fn ambiguous_destinations_are_refused() {
    for (value, part) in [
        (
            "https://git.example.com/x",
            "found a URL; write the host name alone, as in `git.example.com`",
        ),
        ("git@git.example.com:team/repo.git", "`user@host`"),
        ("git.example.com/team", "a name with a path"),
        ("git.example.com:22", "put the port in `ports`"),
        ("'[fd00::1]:22'", "write `fd00::1` alone"),
        ("22:22", "has a port"),
        (
            "10.0.0.5/8",
            "write `10.0.0.0/8` for the range, or `10.0.0.5`",
        ),
        ("10.0.0.0/33", "from 0 to 32"),
        ("10.0.0.0/255.0.0.0", "bad prefix length"),
        ("010.0.0.1", "octal"),
        ("10.0.0", "not an address"),
        ("10.0.0.256", "not an address"),
        ("1O.0.0.1", "ends in a number"),
        ("10.0.0.1-10.0.0.9", "span of addresses"),
        ("::ffff:10.0.0.0/104", "write `10.0.0.0/8`"),
        ("fe80::1%eth0", "zone id"),
        ("a.example, b.example", "as a list"),
        ("a.example b.example", "as a list"),
        ("a..example", "a dot too many"),
        ("no", "YAML boolean"),
        ("“a.example”", "smart quote"),
        ("a.example\u{a0}", "non-breaking space"),
        ("a\u{200b}.example", "invisible character"),
        ("!a.example", "YAML tag"),
        ("[[a.example]]", "found a list"),
        ("''", "empty"),
        ("[]", "`match` is empty"),
        ("", "`match` is empty"),
        (&format!("{}.example", "a".repeat(64)), "too long"),
    ] {
        assert_breaks(&format!("match: {value}\nvia: t"), part);
    }
}

#[test]
fn a_bad_optional_field_never_widens_its_route() {
    for (field, part) in [
        ("ports: []", "could mean none or all"),
        ("ports: [~]", "could mean none or all"),
        ("ports: 22:22", "has a `:`"),
        ("ports: 022", "octal"),
        ("ports: 0", "from 1 to 65535"),
        ("ports: 65536", "from 1 to 65535"),
        ("ports: 90-80", "write `80-90`"),
        ("ports: 22/sctp", "not a port"),
        ("ports: 22,443", "as a list"),
        ("port: 22", "did you mean `ports`?"),
        ("on_failure: direct", "did you mean `onFailure`?"),
        ("from: {cidrs: []}", "no pod or every pod"),
        ("from:\n  cidrs:", "no pod or every pod"),
        ("from: {cidr: 10.1.0.0/16}", "did you mean `cidrs`?"),
        ("from: 10.1.0.0/16", "takes a mapping"),
        ("from: []", "takes a mapping"),
        ("from: {host: maybe}", "`true`, `false` or `only`"),
        (
            "from: {host: only, cidrs: 10.1.0.0/16}",
            "leaves out every pod",
        ),
        ("except: 10.0.0.5/8", "host bits"),
        ("onFailure: drop", "`reject` or `direct`"),
        ("to: 127.0.0.1:80", "loopback"),
        ("to: 10.1.0.0/24", "not one server"),
        ("to: b.example:http", "not a port"),
        ("via: u", "line 5: duplicate key `via`, also on line 4"),
        ("<<: text", "merges mappings"),
    ] {
        assert_breaks(&format!("match: a.example\nvia: t\n{field}"), part);
    }
}

#[test]
fn via_is_checked() {
    for (via, part) in [
        ("", "has no exit"),
        ("via: []", "has no exit"),
        ("via: T", "line 4: unknown exit `T`, did you mean `t`?"),
        ("via: driect", "did you mean `direct`?"),
        ("via: [t, office]", "define it under `exits`"),
        ("via: [t, direct]", "`onFailure: direct`"),
        ("via: [a, b, c, d, e]", "at most 4"),
        ("via: direct\nto: 100.64.0.9", "does not go with"),
    ] {
        assert_breaks(&format!("match: a.example\n{via}"), part);
    }
}

#[test]
fn to_cannot_point_into_another_source_s_cluster() {
    let route = routes(&["match: a.example, to: 10.96.0.1, via: t"]);
    let loaded = fresh(&[
        exits(),
        file("f", &route),
        file("z", "cluster: 10.96.0.0/12"),
    ]);
    assert_error(&loaded, "f, line 2: `to`: `10.96.0.1` is inside `cluster`");
    assert_eq!(standings(&loaded), [("f/a.example", Standing::Broken)]);
}

#[test]
fn exits_are_checked() {
    for (exits, part) in [
        ("{x: }", "has no `interface`"),
        ("{x: tun2}", "such as `{interface: tailscale0}`"),
        ("{x: {interface: a-very-long-device}}", "at most 15 bytes"),
        ("{x: {interface:tun2}}", "put a space after `interface:`"),
        ("{direct: {interface: tun2}}", "reserved"),
        ("[{name: x, interface: tun2}]", "exits by name"),
    ] {
        let loaded = read(&format!("exits: {exits}"));
        assert_error(&loaded, part);
        assert_eq!(Vec::from_iter(loaded.config.exits.keys()), ["t", "u"]);
    }
}

#[test]
fn a_syntax_error_names_its_cause_and_spares_the_other_documents() {
    for (text, part) in [
        (
            "routes:\n  - match: *.example.com\n",
            "line 4: an unquoted `*`",
        ),
        (
            "routes:\n  - match: [a.example, *]\n",
            "line 4: an unquoted `*`",
        ),
        (
            "routes:\n  - match: *hosts\n",
            "line 4: this alias has no anchor",
        ),
        (
            "routes: &a [*a]\n",
            "line 3: this alias is inside its own anchor",
        ),
        (
            "routes:\n\t- match: x.example\n",
            "line 4: this line is indented with a tab",
        ),
        (
            "routes:\n  - match: x.example\n\tvia: t\n",
            "line 5: this line is indented with a tab",
        ),
        (
            "routes:\n  - via: t\n\u{a0}\u{a0}  match: x.example\n",
            "line 5: found a non-breaking space",
        ),
        ("routes:\n  - match: \"x.example\n", "quote"),
        ("routes:\n  - match: [x.example\n", "brackets"),
        (
            "routes:\n<<<<<<< HEAD\n  - match: x.example\n",
            "merge conflict",
        ),
        ("cluster:\n\0routes: []\n", "line 4: found a NUL byte"),
        ("rouets: []\n", "did you mean `routes`?"),
        ("- match: x.example\n", "expected a mapping with `routes`"),
    ] {
        let loaded = read(&format!(
            "routes: {{match: a.example, via: t}}\n---\n{text}---\nroutes: {{match: b.example, via: t}}"
        ));
        assert_error(&loaded, part);
        let working = [
            ("f/a.example", Standing::Current),
            ("f/b.example", Standing::Current),
        ];
        assert_eq!(standings(&loaded), working, "{text}");
    }
}

#[test]
fn secrets_are_not_repeated() {
    let mut texts = vec![
        "[Interface]\nPrivateKey = hunter2=\n".to_owned(),
        "hunter2".to_owned(),
    ];
    for secret in [
        "http://bob:hunter2@proxy:3128",
        "bob:hunter2",
        "https://a.example/?token=hunter2",
    ] {
        for field in [
            "match",
            "except",
            "to",
            "via",
            "ports",
            "onFailure",
            "mode",
            "from",
        ] {
            texts.push(format!("routes:\n  - {field}: {secret}"));
        }
        for field in ["proxy", "porxy", "interface", "credentials"] {
            texts.push(format!("exits:\n  x:\n    {field}: {secret}"));
        }
        texts.push(format!("exits:\n  x:\n    proxy: \"{secret}"));
        texts.push(format!("exits: {{x: {{proxy:{secret}}}}}"));
        texts.push(format!("exits: {{{secret}}}"));
    }
    for text in texts {
        let errors = errors(&read(&text)).concat();
        assert!(
            !errors.is_empty() && !errors.contains("hunter2"),
            "{text}: {errors}"
        );
    }
}
