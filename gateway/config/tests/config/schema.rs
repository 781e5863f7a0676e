//! The JSON Schema for editors, held against the reader.

mod generate;
mod structural;

use std::{env, fs};

use boon::{Compiler, Schemas};
use generate::schema;
use serde_json::Value;

use super::*;

/// `renew` gets the text that is committed.
fn assert_fresh(path: &str, renew: impl FnOnce(&str) -> String) {
    let path = format!("{}/../../deploy/{path}", env!("CARGO_MANIFEST_DIR"));
    let committed = fs::read_to_string(&path).unwrap();
    let fresh = renew(&committed);
    if env::var_os("BYWAY_UPDATE_DOCS").is_some() {
        return fs::write(path, fresh).unwrap();
    }
    assert!(
        committed == fresh,
        "{path} is stale; run `BYWAY_UPDATE_DOCS=1 cargo test --test config schema`"
    );
}

#[test]
fn the_committed_schema_is_fresh() {
    assert_fresh("schema/byway.schema.json", |_| format!("{:#}\n", schema()));
}

#[test]
fn the_charts_schema_is_fresh() {
    let mut document = schema();
    let fields = document.as_object_mut().unwrap();
    fields.remove("$schema");
    let mut definitions = fields.remove("definitions").unwrap();
    // With Tailscale, the chart completes this exit.
    document["properties"]["exits"]["properties"]["tailnet"] =
        serde_json::json!({"type": ["object", "null"]});
    definitions["config"] = document;
    assert_fresh("helm/byway/values.schema.json", |committed| {
        let start = "  \"definitions\": ";
        let old = committed.lines().find(|it| it.starts_with(start)).unwrap();
        committed.replace(old, &format!("{start}{definitions},"))
    });
}

#[test]
fn the_route_sets_schema_is_fresh() {
    assert_fresh("helm/byway/files/routeset-spec.json", |_| {
        format!("{:#}\n", structural::spec())
    });
}

/// Tells whether a YAML text passes the schema.
fn validator() -> impl Fn(&str) -> bool {
    let (mut schemas, mut compiler) = (Schemas::new(), Compiler::new());
    compiler.add_resource("urn:byway", schema()).unwrap();
    let index = compiler.compile("urn:byway", &mut schemas).unwrap();
    move |text| {
        schemas
            .validate(&serde_saphyr::from_str(text).unwrap(), index)
            .is_ok()
    }
}

#[test]
fn the_examples_pass() {
    let passes = validator();
    let mut texts = Vec::new();
    for document in docs::examples()
        .iter()
        .flat_map(|example| example.split("---\n"))
    {
        let value: Value = serde_saphyr::from_str(document).unwrap();
        match value["data"].as_object() {
            Some(data) => texts.extend(data.values().map(|text| text.as_str().unwrap().to_owned())),
            None => texts.push(document.to_owned()),
        }
    }
    assert!(texts.len() > docs::examples().len());
    for text in texts {
        assert!(passes(&text), "{text}");
    }
}

#[test]
fn both_accept_and_refuse_the_same() {
    let passes = validator();
    let field = |field| routes(&[&format!("match: a.example, via: t, {field}")]);
    let exit = |fields| format!("exits: {{x: {{{fields}}}}}");
    let matching = |value| routes(&[&format!("match: {value}, via: t")]);
    // Each mistake beside its fixed form.
    let pairs = [
        ["route: []", "routes: []"].map(str::to_owned),
        ["cluster: pods", "cluster: 10.0.0.0/8"].map(str::to_owned),
        [
            "routes: {match: a.example}",
            "routes: {match: a.example, via: direct}",
        ]
        .map(str::to_owned),
        [
            "exits: {direct: {interface: a}}",
            "exits: {d: {interface: a}}",
        ]
        .map(str::to_owned),
        ["'https://a.example'", "A.example."].map(matching),
        ["'a.example:22'", "bücher.example"].map(matching),
        ["10.0.0.0/33", "10.0.0.0/32"].map(matching),
        ["10.0.0.256", "10.0.0.255"].map(matching),
        ["'fd00::/129'", "'fd00::/128'"].map(matching),
        ["'a.example, b.example'", "[a.example, b.example]"].map(matching),
        ["'a.*.example'", "'*.a.example'"].map(matching),
        ["'*example'", "'*'"].map(matching),
        ["address: fake", "address: virtual"].map(field),
        [
            "interface: a, resolver: dns.example",
            "interface: a, resolver: '[fd00::53]:5353'",
        ]
        .map(exit),
        [
            "interface: a, resolver: 10.0.0.0/8",
            "interface: a, resolver: 10.0.0.53",
        ]
        .map(exit),
        ["[]", "[a.example]"].map(matching),
        ["port: 22", "ports: 22"].map(field),
        ["ports: 65536", "ports: '65535'"].map(field),
        ["ports: 22/sctp", "ports: 22-23/udp"].map(field),
        ["ports: []", "ports: [1]"].map(field),
        ["onFailure: drop", "onFailure: direct"].map(field),
        ["mode: audit", "mode: observe"].map(field),
        ["to: 'http://b.example'", "to: '[fd00::9]:80'"].map(field),
        ["from: argocd", "from: {namespaces: argocd}"].map(field),
        ["from: {namespaces: Argo}", "from: {namespaces: [argo]}"].map(field),
        ["from: {host: always}", "from: {host: only}"].map(field),
        [
            "from: {labels: {matchLabels: [a]}}",
            "from: {labels: {matchLabels: {a: b}}}",
        ]
        .map(field),
        [
            "nodes: {matchExpressions: [{key: a, operator: Is}]}",
            "nodes: {matchExpressions: [{key: a, operator: Exists}]}",
        ]
        .map(field),
        [
            "from: {serviceAccounts: ['a/*']}",
            "from: {serviceAccounts: [a/b]}",
        ]
        .map(field),
        ["nodes: [a=b]", "nodes: a=b"].map(field),
        ["nodes: 'a: b'", "nodes: {example.com/a: 1}"].map(field),
        ["", "interface: a"].map(exit),
        ["door: open", "door: true"].map(field),
        [
            "interface: a, proxy: 'http://p'",
            "proxy: 'socks5h://[fd00::1]:1080/'",
        ]
        .map(exit),
        [
            "proxy: 'http://a:b@p'",
            "proxy: 'http://p', credentials: {secret: a}",
        ]
        .map(exit),
        ["proxy: 'p:3128'", "proxy: 'http://p:3128'"].map(exit),
        [
            "proxy: 'http://p', tls: {file: /a}",
            "proxy: 'https://p', tls: {file: /a}",
        ]
        .map(exit),
        [
            "proxy: 'http://p', probe: a.example",
            "proxy: 'http://p', probe: 'a.example:1'",
        ]
        .map(exit),
        [
            "proxy: 'http://p', resolver: 10.0.0.53",
            "wireguard: {secret: a}, resolver: 10.0.0.53",
        ]
        .map(exit),
        [
            "interface: a, probe: a.example",
            "interface: a, probe: 10.0.0.1",
        ]
        .map(exit),
        [
            "interface: a, credentials: {secret: a}",
            "interface: a, exclusive: true",
        ]
        .map(exit),
        ["wireguard: a", "wireguard: {file: /a}"].map(exit),
        [
            "wireguard: {secret: a, file: /a}",
            "wireguard: {secret: a.b}",
        ]
        .map(exit),
        [
            "interface: a, delegateTo: b",
            "interface: a, delegateTo: b, allow: 10.0.0.1",
        ]
        .map(exit),
    ];
    for [mistake, fixed] in pairs {
        let verdicts = |text| (errors(&read(text)).is_empty(), passes(text));
        assert_eq!(verdicts(&mistake), (false, false), "{mistake}");
        assert_eq!(verdicts(&fixed), (true, true), "{fixed}");
    }
}
