//! A node with a pod, an exit that works and one that does not; and curl.

use std::collections::BTreeMap;
use std::fs;

use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{
    Byway, Connection, Exit, ExitKind, Family, Host, Lab, Pod, Server, Transport, wait_until,
};
use byway_tests::node::outcome;

pub const PORT: u16 = 7;
pub const LOCAL: &str = "http://127.0.0.1:9943";

/// `routes.yaml/git` works, and `routes.yaml/lost` has no exit.
pub const CONFIG: &str = "
exits:
  tunnel: {interface: exit0}
  spare: {interface: absent0}
routes:
  - {name: git, match: 100.64.0.7, via: tunnel}
  - {name: lost, match: 100.64.9.0/24, via: spare}
";

pub const HOSTILE_NAME: &str = r#""'></title><img id=owned src=x>\"#;
/// How the id from [`Scene::add_hostile_route`] must be shown.
pub const HOSTILE_ID: &str = r#"\u{1b}[31m\n\u{202e}.yaml/"'></title><img id=owned src=x>\"#;

pub struct Scene {
    pub byway: Byway,
    pub pod: Pod,
    _server: Server,
    _exit: Exit,
    pub lab: Lab,
}

impl Scene {
    /// With no agent yet.
    pub fn new(flags: &[&str]) -> Self {
        let lab = Lab::default();
        let exit = lab.exit(ExitKind::Ethernet, "exit0");
        let byway = lab.byway(flags);
        byway.write_config(CONFIG);
        Self {
            byway,
            pod: lab.pod(),
            _server: Server::start(&exit.servers, PRIVATE, PORT),
            _exit: exit,
            lab,
        }
    }

    pub fn running(flags: &[&str]) -> Self {
        let mut scene = Self::new(flags);
        scene.start();
        scene
    }

    /// From the folder, so that files can be added.
    pub fn start(&mut self) {
        let file = self.byway.config_file.clone();
        self.byway.config_file.pop();
        self.byway.start();
        self.byway.config_file = file;
    }

    /// A route's name may hold no control character, but the name of its file may.
    pub fn add_route(&self, file: &str, fields: &str) {
        let (before, draft) = (self.byway.status().revision, self.lab.dir().join("draft"));
        fs::write(&draft, format!("routes: [{{{fields}}}]")).unwrap();
        fs::rename(draft, self.byway.config_file.with_file_name(file)).unwrap();
        wait_until("the route is in the kernel", || {
            self.byway.status().revision > before
        });
    }

    /// Its id tries to leave an element, an attribute, a label and a line. It takes [`Scene::be_refused`].
    pub fn add_hostile_route(&self) {
        self.add_route(
            "\x1b[31m\n\u{202e}.yaml",
            &format!("name: {HOSTILE_NAME:?}, match: 100.64.9.0/25, via: spare"),
        );
    }

    pub fn connect(&self, transport: Transport) -> Connection {
        let connection = self.pod.connect(transport, PRIVATE.at(Family::V4, PORT));
        connection.expect("a connection through the exit")
    }

    pub fn be_refused(&self) {
        let outcome = self
            .pod
            .connect(Transport::Tcp, ([100, 64, 9, 1], PORT).into());
        assert!(outcome.is_err());
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> String {
        let answer = curl(&self.lab.node, &[&format!("{LOCAL}{path}")]).expect(path);
        assert_eq!(answer.status, 200, "{answer:?}");
        answer.body
    }

    /// By name and labels, as they are written.
    pub fn samples(&self) -> BTreeMap<String, u64> {
        let text = self.get("/metrics");
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        let pairs = lines.map(|line| line.rsplit_once(' ').expect(line));
        pairs
            .map(|(series, value)| (series.to_owned(), value.parse().expect(value)))
            .collect()
    }
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

/// The error is curl's own.
pub fn curl(from: &Host, arguments: &[&str]) -> Result<Answer, String> {
    let mut curl = from.command("curl");
    curl.args(["--disable", "--silent", "--show-error", "--include"]);
    curl.args(["--noproxy", "*", "--max-time", "30"]);
    let text = outcome(curl.args(arguments))?;
    let (head, body) = text.split_once("\r\n\r\n").expect(&text);
    let status = head.split(' ').nth(1).and_then(|it| it.parse().ok());
    Ok(Answer {
        status: status.expect(head),
        head: head.to_owned(),
        body: body.to_owned(),
    })
}

#[track_caller]
pub fn status_of(from: &Host, arguments: &[&str]) -> u16 {
    curl(from, arguments).expect("an answer").status
}
