//! Every place where byway could give a secret away.

use std::{fs, net::Ipv4Addr, os::unix::fs::MetadataExt, path::PathBuf};

use super::{Byway, Host};
use crate::http;

const LISTEN_PORT: u16 = 9943;

/// The running agent's log, state folder, metrics and page, its commands' output, and the arguments
/// of every process on `node`.
pub fn all_that_shows(byway: &Byway, node: &Host) -> String {
    let mut shown = byway.log().into_bytes();
    for entry in fs::read_dir(&byway.state_dir).expect("the state folder") {
        shown.extend(fs::read(entry.expect("a file").path()).unwrap_or_default());
    }
    for command in ["status", "exits"] {
        for format in ["text", "json"] {
            let output = byway.command(command).args(["-o", format]).output();
            let output = output.expect("running byway");
            shown.extend([output.stdout, output.stderr].concat());
        }
    }
    for request in ["GET /metrics", "GET /"] {
        let stream = http::connect(node, (Ipv4Addr::LOCALHOST, LISTEN_PORT).into());
        let answer = stream.and_then(|stream| http::send(stream, request, ""));
        let answer = answer.expect(request);
        assert_eq!(answer.status, 200, "{request}: {}", answer.body);
        shown.extend(answer.body.bytes());
    }
    let arguments = arguments_on(node);
    assert!(arguments.contains("\0agent\0"), "{arguments}");
    String::from_utf8_lossy(&shown).into_owned() + &arguments
}

fn arguments_on(host: &Host) -> String {
    let inode = |path: PathBuf| fs::metadata(path).map(|it| it.ino()).ok();
    let own = inode(host.netns_path().into()).expect("the host's network");
    let processes = fs::read_dir("/proc").expect("the processes").flatten();
    let processes = processes.filter(|it| inode(it.path().join("ns/net")) == Some(own));
    let arguments = processes.flat_map(|it| fs::read_to_string(it.path().join("cmdline")));
    arguments.collect()
}
