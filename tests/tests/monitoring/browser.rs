//! Headless Chromium on a host of the lab, driven by the DevTools protocol over a pipe.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::{fd::OwnedFd, unix::net::UnixStream};
use std::path::Path;
use std::process::Child;

use base64::{Engine, prelude::BASE64_STANDARD};
use byway_tests::lab::{Lab, PATIENCE, eventually};
use serde_json::{Value, json};

/// The lab needs root, and as root Chromium has no sandbox.
const FLAGS: &str = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync --no-proxy-server \
    --disable-breakpad --hide-scrollbars --remote-debugging-pipe";

pub struct Browser {
    /// What pages have asked for.
    pub requests: Vec<String>,
    /// Exceptions, failed loads and breaches of the content security policy.
    pub complaints: Vec<String>,
    pipe: BufReader<UnixStream>,
    session: Value,
    calls: u64,
    chromium: Child,
}

impl Browser {
    pub fn start(lab: &Lab) -> Self {
        byway_tests::needs::require("chromium");
        let (ours, theirs) = UnixStream::pair().expect("a pipe");
        ours.set_read_timeout(Some(PATIENCE * 4)).expect("a limit");
        let home = lab.dir().join("chromium");
        let mut command = lab.node.command("sh");
        command.args(["-c", r#"exec chromium "$@" 3<&0 4<&0 </dev/null >&2"#, "sh"]);
        command.args(FLAGS.split(' ')).env("HOME", &home);
        command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        command.arg(format!("--user-data-dir={}", home.display()));
        command
            .env("TMPDIR", lab.dir())
            .stdin(OwnedFd::from(theirs));
        command.stderr(File::create(lab.dir().join("chromium.log")).expect("a log"));
        let mut browser = Self {
            requests: Vec::new(),
            complaints: Vec::new(),
            pipe: BufReader::new(ours),
            session: Value::Null,
            calls: 0,
            chromium: command.spawn().expect("starting Chromium"),
        };
        drop(command);
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let tab = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = browser.call("Target.attachToTarget", tab)["sessionId"].take();
        for domain in ["Log", "Network", "Runtime"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        let screen = json!({"width": 1200, "height": 600, "deviceScaleFactor": 1, "mobile": false});
        browser.call("Emulation.setDeviceMetricsOverride", screen);
        browser
    }

    #[track_caller]
    pub fn open(&mut self, url: &str) {
        let outcome = self.call("Page.navigate", json!({"url": url}));
        assert_eq!(outcome["errorText"], Value::Null, "{url}");
        self.wait_until(&format!(
            "location.href == {url:?} && document.readyState == 'complete'"
        ));
    }

    /// `Null` if it throws, or if the page goes meanwhile.
    pub fn evaluate(&mut self, expression: &str) -> Value {
        let request = json!({"expression": expression, "returnByValue": true});
        self.call("Runtime.evaluate", request)["result"]["value"].take()
    }

    /// The text of all that `selector` finds, a line for each.
    pub fn text(&mut self, selector: &str) -> String {
        let all = format!("[...document.querySelectorAll({selector:?})]");
        let text = self.evaluate(&format!(r"{all}.map(it => it.textContent).join('\n')"));
        text.as_str().unwrap_or_default().to_owned()
    }

    #[track_caller]
    pub fn wait_until(&mut self, expression: &str) {
        let held = eventually(|| (self.evaluate(expression) == true).then_some(()));
        assert!(held.is_some(), "never {expression}: {}", self.text("body"));
    }

    #[track_caller]
    pub fn wait_for_text(&mut self, selector: &str, words: &str) {
        let found = eventually(|| self.text(selector).contains(words).then_some(()));
        assert!(
            found.is_some(),
            "no {words:?} in {selector}: {}",
            self.text("body")
        );
    }

    /// Fills in the explain box and sends it. Gives the answer.
    #[track_caller]
    pub fn explain(&mut self, source: &str, destination: &str) -> String {
        self.evaluate(&format!(
            "window.isAsking = true;
             document.forms[0].source.value = {source:?};
             document.forms[0].destination.value = {destination:?};
             document.querySelector('form button').click()"
        ));
        self.wait_until("!window.isAsking && document.readyState == 'complete'");
        self.text("#explain form + *")
    }

    /// No element came of [`HOSTILE_NAME`](crate::scene::HOSTILE_NAME), and no character that drives a terminal or turns text round.
    #[track_caller]
    pub fn assert_nothing_was_injected(&mut self) {
        assert_eq!(
            self.evaluate("document.getElementById('owned') === null"),
            true
        );
        assert!(!self.text("body").contains(['\x1b', '\u{202e}']));
    }

    /// `light` or `dark`.
    pub fn prefer(&mut self, scheme: &str) {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.call("Emulation.setEmulatedMedia", features);
    }

    /// Of the page down to the end of the element `last`.
    pub fn save_screenshot(&mut self, last: &str, path: &Path) {
        let end = format!("document.querySelector({last:?}).getBoundingClientRect().bottom");
        let height = self.evaluate(&format!("Math.round(scrollY + {end}) + 15"));
        let clip = json!({"x": 0, "y": 0, "width": 1200, "height": height, "scale": 1});
        let request = json!({"captureBeyondViewport": true, "clip": clip});
        let shot = self.call("Page.captureScreenshot", request);
        let png = BASE64_STANDARD.decode(shot["data"].as_str().expect("a picture"));
        fs::write(path, png.expect("base64")).expect("saving the picture");
    }

    /// Nothing went wrong, and nothing was fetched from outside `prefix`.
    #[track_caller]
    pub fn assert_stayed_under(&mut self, prefix: &str) {
        assert_eq!(self.complaints, [""; 0]);
        let requests = std::mem::take(&mut self.requests);
        assert!(requests.iter().any(|url| url.ends_with("/page.js")));
        assert!(
            requests.iter().all(|url| url.starts_with(prefix)),
            "{requests:?}"
        );
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut request = json!({"id": self.calls, "method": method, "params": params});
        if !self.session.is_null() {
            request["sessionId"] = self.session.clone();
        }
        let sent = self
            .pipe
            .get_mut()
            .write_all(format!("{request}\0").as_bytes());
        sent.expect("Chromium listens");
        loop {
            let mut bytes = Vec::new();
            self.pipe
                .read_until(0, &mut bytes)
                .expect("Chromium answers");
            assert_eq!(bytes.pop(), Some(0), "Chromium ended; is it installed?");
            let mut message: Value = serde_json::from_slice(&bytes).expect("JSON");
            let about = &message["params"];
            match message["method"].as_str() {
                Some("Network.requestWillBeSent") => {
                    self.requests
                        .extend(about["request"]["url"].as_str().map(String::from));
                }
                Some("Log.entryAdded" | "Runtime.exceptionThrown") => {
                    self.complaints.push(about.to_string());
                }
                _ if message["id"] == self.calls => return message["result"].take(),
                _ => {}
            }
        }
    }
}

impl Drop for Browser {
    /// When its pipe closes, Chromium ends its other processes too.
    fn drop(&mut self) {
        let _ = self.pipe.get_ref().shutdown(Shutdown::Both);
        eventually(|| self.chromium.try_wait().ok()?);
        let _ = self.chromium.kill();
        let _ = self.chromium.wait();
    }
}
