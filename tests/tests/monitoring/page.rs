//! The page in Chromium, straight from the agent.

use byway_tests::lab::{Transport, Worker};

use crate::browser::Browser;
use crate::scene::{HOSTILE_ID, HOSTILE_NAME, LOCAL, Scene};

#[test]
fn the_page_follows_the_node_and_shows_names_as_text() {
    let mut scene = Scene::running(&[]);
    let mut browser = Browser::start(&scene.lab);
    // A proxy in front need not strip its prefix.
    for url in [format!("{LOCAL}/some/prefix/"), format!("{LOCAL}/")] {
        browser.open(&url);
        // The route `lost` has no exit up.
        assert_eq!(browser.text(".badge"), "degraded");
        browser.assert_stayed_under(&url);
    }
    browser.wait_for_text("#overview > :first-child", "exit spare is down");
    assert_eq!(browser.text(".item.bad .name"), "routes.yaml/lost\nspare");
    assert_eq!(browser.text(".busy"), "");
    browser.evaluate("window.isFirstLoad = true");

    let connection = scene.connect(Transport::Tcp);
    let traffic = Worker::repeat(move || connection.echo(10_000).unwrap());
    browser.wait_for_text(".busy .name", "pod2\nroutes.yaml/git\ntunnel");
    browser.wait_for_text(".rate", "iB/s");
    drop(traffic);

    scene.add_hostile_route();
    scene.be_refused();
    browser.wait_for_text("#routes td", HOSTILE_ID);
    browser.wait_for_text("#refusals td", "exit_down");
    for part in [".item title", "#refusals td"] {
        assert!(browser.text(part).contains(HOSTILE_ID), "{part}");
    }
    assert_eq!(browser.text(".item.doubtful .name"), "pod2");
    scene.add_route("<img id=owned src=x>\x1b.yaml", "match: <b>, via: tunnel");
    browser.wait_for_text(".problem.bad", r"<img id=owned src=x>\u{1b}.yaml");
    assert!(browser.text(".problem.bad code").contains("<b>"));
    browser.assert_nothing_was_injected();
    assert_eq!(browser.evaluate("isFirstLoad"), true);

    let answer = browser.explain("10.244.1.2", "100.64.9.1:7");
    assert!(
        answer.contains(HOSTILE_ID) && answer.contains("refused"),
        "{answer}"
    );
    browser.assert_nothing_was_injected();
    let answer = browser.explain(HOSTILE_NAME, HOSTILE_NAME);
    assert!(answer.starts_with("source"), "{answer}");
    assert_eq!(
        browser.evaluate("document.forms[0].source.value"),
        HOSTILE_NAME
    );
    browser.assert_nothing_was_injected();
    assert_eq!(browser.complaints, [""; 0]);

    let [light, dark] = ["light", "dark"].map(|scheme| {
        browser.prefer(scheme);
        browser.evaluate("getComputedStyle(document.body).backgroundColor")
    });
    assert_ne!(light, dark);

    let is_warned = "document.getElementById('silence').checkVisibility()";
    assert_eq!(browser.evaluate(is_warned), false);
    scene.byway.stop();
    browser.wait_until(is_warned);
    scene.start();
    browser.wait_until(&format!("!{is_warned}"));
}
