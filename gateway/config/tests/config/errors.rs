//! An error names the place, the cause and the fix, and spoils only its own entry.

use super::*;

/// Checks that `fields`, from line 3 on, spare their route's neighbour and not the route.
#[track_caller]
fn broken_by(fields: &str) -> Loaded {
    let loaded = read(&format!(
        "routes:\n  - {{match: good.example, via: t}}\n  - {}\n",
        fields.replace('\n', "\n    ")
    ));
    let mut current = standings(&loaded);
    current.retain(|(_, standing)| *standing == Standing::Current);
    assert_eq!(current, [("f/good.example", Standing::Current)], "{fields}");
    loaded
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
fn the_fix_is_apart_from_the_message() {
    let problem = &broken_by("match: a.example\nvia: t\nports: 90-80").problems[0];
    assert_eq!(problem.code, INVALID_VALUE);
    assert_eq!(problem.message, "`ports`: `90-80` runs backwards");
    assert_eq!(problem.fix.as_deref(), Some("write `80-90`"));
}

#[test]
fn ambiguous_destinations_are_refused() {
    for (value, code) in [
        ("“a.example”", LOOKALIKE_CHARACTER),
        ("a.example\u{a0}", LOOKALIKE_CHARACTER),
        ("a\u{200b}.example", LOOKALIKE_CHARACTER),
        ("!a.example", YAML_SYNTAX),
        ("[[a.example]]", WRONG_TYPE),
        ("''", EMPTY_FIELD),
        ("[]", EMPTY_FIELD),
        ("", EMPTY_FIELD),
    ] {
        assert_code(&broken_by(&format!("match: {value}\nvia: t")), code);
    }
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
        (&format!("{}.example", "a".repeat(64)), "too long"),
    ] {
        assert_error(&broken_by(&format!("match: {value}\nvia: t")), part);
    }
}

#[test]
fn a_bad_optional_field_never_widens_its_route() {
    for (field, code) in [
        ("ports: []", EMPTY_FIELD),
        ("ports: [~]", EMPTY_FIELD),
        ("ports: 22/sctp", INVALID_VALUE),
        ("from: {cidrs: []}", EMPTY_FIELD),
        ("from:\n  cidrs:", EMPTY_FIELD),
        ("from: 10.1.0.0/16", WRONG_TYPE),
        ("from: []", WRONG_TYPE),
        ("from: {host: only, cidrs: 10.1.0.0/16}", CONFLICTING_FIELDS),
        ("to: 127.0.0.1:80", RESERVED_DESTINATION),
        ("to: 10.1.0.0/24", INVALID_VALUE),
        ("to: b.example:http", INVALID_VALUE),
        ("<<: text", YAML_SYNTAX),
    ] {
        assert_code(
            &broken_by(&format!("match: a.example\nvia: t\n{field}")),
            code,
        );
    }
    for (field, part) in [
        ("ports: 22:22", "has a `:`"),
        ("ports: 022", "octal"),
        ("ports: 0", "from 1 to 65535"),
        ("ports: 65536", "from 1 to 65535"),
        ("ports: 90-80", "write `80-90`"),
        ("ports: 22,443", "as a list"),
        ("port: 22", "did you mean `ports`?"),
        ("on_failure: direct", "did you mean `onFailure`?"),
        ("from: {cidr: 10.1.0.0/16}", "did you mean `cidrs`?"),
        ("from: {host: maybe}", "`true`, `false` or `only`"),
        ("except: 10.0.0.5/8", "host bits"),
        ("onFailure: drop", "`reject` or `direct`"),
        ("via: u", "line 5: duplicate key `via`, also on line 4"),
    ] {
        assert_error(
            &broken_by(&format!("match: a.example\nvia: t\n{field}")),
            part,
        );
    }
}

#[test]
fn via_is_checked() {
    for (via, code) in [
        ("", MISSING_FIELD),
        ("via: []", MISSING_FIELD),
        ("via: [t, office]", UNKNOWN_EXIT),
        ("via: [t, direct]", CONFLICTING_FIELDS),
        ("via: [a, b, c, d, e]", OVER_LIMIT),
        ("via: direct\nto: 100.64.0.9", CONFLICTING_FIELDS),
    ] {
        assert_code(&broken_by(&format!("match: a.example\n{via}")), code);
    }
    for (via, part) in [
        ("via: T", "line 4: unknown exit `T`, did you mean `t`?"),
        ("via: driect", "did you mean `direct`?"),
    ] {
        assert_error(&broken_by(&format!("match: a.example\n{via}")), part);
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
