//! `/v1/explain`, and the page's box.

use std::net::Ipv4Addr;

use byway_tests::http;
use serde_json::Value;

use crate::asking::*;

#[test]
fn http_answers_as_the_command_does_and_never_probes() {
    let scene = scene().start(&config(&[&format!(
        "name: '<b>git', match: {NAME}, via: tunnel"
    )]));
    let get = |path: &str| {
        let stream = wait_for("the page's port is open", || {
            http::connect(&scene.lab.node, (Ipv4Addr::LOCALHOST, 9943).into()).ok()
        });
        http::send(stream, &format!("GET {path}"), "").unwrap()
    };
    let arrived = arrivals(&scene.exit.servers, PRIVATE, "");
    let query = format!("source={}&destination={NAME}%3A80", scene.pod.address.v4);
    let said = explain(&scene, "git.example.com:80");
    said.is("carried", "routed", "<b>git");
    for prefix in ["", "/behind/a/proxy"] {
        let answer = get(&format!("{prefix}/v1/explain?{query}"));
        assert_eq!(
            serde_json::from_str::<Value>(&answer.body).expect(&answer.body),
            said.json
        );
    }
    for (query, status, words) in [
        ("", 400, "`source`: give NAMESPACE/POD"),
        ("source=host", 400, "`destination`: give a name"),
        (
            "source=host&destination=a.example:0",
            400,
            "`destination`: ",
        ),
        (
            "source=web/gone&destination=a.example",
            404,
            "no pod web/gone is known",
        ),
        (
            &format!("{query}&probe=true"),
            400,
            "no probe is made over HTTP",
        ),
    ] {
        let answer = get(&format!("/v1/explain?{query}"));
        assert!(
            answer.status == status && answer.body.contains(words),
            "{query}: {answer:?}"
        );
    }
    assert_eq!(arrived.packets(), 0);

    let blank = get("/").body;
    assert!(
        blank.contains("<form>") && !blank.contains("<pre>"),
        "{blank}"
    );
    let shown = said
        .text
        .trim_end()
        .replace('<', "&lt;")
        .replace('>', "&gt;");
    let page = get(&format!("/?{query}")).body;
    assert!(page.contains(&format!("<pre>{shown}</pre>")), "{page}");
    let page = get("/?source=host&destination=%22%3E%3Ci%3E%1B%5B2J").body;
    assert!(
        page.contains("<code>destination</code>: ") && page.contains("&quot;&gt;&lt;i&gt;"),
        "{page}"
    );
    assert!(!page.contains("<i>") && !page.contains('\x1b'), "{page}");
}
