//! Running the command, and judging what it says.

use std::process::Command;

use serde_json::{Value, json};

pub use crate::support::*;

pub const NAME: &str = "git.example.com";

pub struct Said {
    pub text: String,
    pub json: Value,
    pub code: Option<i32>,
}

pub fn ask(command: impl Fn() -> Command, arguments: &str) -> Said {
    let run = |format| {
        command()
            .args(arguments.split(' '))
            .args(["-o", format])
            .output()
            .unwrap()
    };
    let (text, json) = (run("text"), run("json"));
    Said {
        code: text.status.code(),
        text: String::from_utf8([text.stdout, text.stderr].concat()).unwrap(),
        json: serde_json::from_slice(&json.stdout).unwrap_or_default(),
    }
}

pub fn explain(scene: &Scene, destination: &str) -> Said {
    let arguments = format!("{} {destination}", scene.pod.address.v4);
    ask(|| scene.byway.command("explain"), &arguments)
}

impl Said {
    #[track_caller]
    pub fn is(&self, verdict: &str, cause: &str, words: &str) -> &Self {
        let Self { text, json, code } = self;
        assert_eq!(
            (&json["verdict"], &json["cause"]),
            (&json!(verdict), &json!(cause)),
            "{text}"
        );
        assert_eq!(
            *code,
            Some(["refused", "delayed"].contains(&verdict).into()),
            "{text}"
        );
        self.says(words)
    }

    #[track_caller]
    pub fn says(&self, words: &str) -> &Self {
        assert!(self.text.contains(words), "no {words:?} in:\n{}", self.text);
        self
    }
}

pub fn scene() -> Scene {
    let scene = Scene::new(Routed, Ethernet);
    scene.lab.dns.set(NAME, &PRIVATE.both());
    scene
}
