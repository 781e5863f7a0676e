//! Many connections to one server and port: at once, and in a row. Any failure ends the run.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::thread;
use std::time::Instant;

use byway_tests::lab::{Byway, Host, Pod, bind};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::Type;

use crate::paths::{Path, SERVER, kubernetes_node, one_route};
use crate::table::{head_of, line, with_commas};

const PODS: u32 = 7;
const AT_ONCE: u32 = 35_000;
const IN_A_ROW: u32 = 500_000;

/// The two ends of a connection.
type Ends = (TcpStream, TcpStream);

struct Crowd<'a> {
    path: &'a Path,
    listener: TcpListener,
    port: u16,
}

pub fn measure(shrink: u32) -> String {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).expect("the limit on open files");
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).expect("a higher limit on open files");
    let lab = kubernetes_node();
    let pods: Vec<Pod> = (0..PODS).map(|_| lab.pod()).collect();
    let path = Path::new("byway", &lab, &pods[0], &lab.node);
    let byway = lab.agent(&one_route());
    pods.iter().for_each(|pod| byway.wait_for_pod(pod));

    let each = AT_ONCE / PODS / shrink;
    let at_once = row("at once", each * PODS, &lab.node, &byway, || {
        let all_open = || assert_eq!(byway.status().flows, u64::from(each * PODS));
        Crowd::new(&path, 80).hold(&pods, each, &all_open);
    });
    let in_a_row = row("in a row", IN_A_ROW / shrink, &lab.node, &byway, || {
        let crowd = Crowd::new(&path, 81);
        let done = pods[0].enter(|| (0..IN_A_ROW / shrink).try_for_each(|it| crowd.short(it)));
        done.expect("a short connection");
    });
    head_of(
        "Connections",
        &["Seconds", "Drops", "Conntrack entries made"],
    ) + &at_once
        + &in_a_row
}

fn row(how: &str, count: u32, node: &Host, byway: &Byway, run: impl FnOnce()) -> String {
    node.run("conntrack --flush");
    let start = Instant::now();
    run();
    let seconds = start.elapsed().as_secs();
    let drops: u64 = byway.status().drops.values().sum();
    let entries: u64 = node
        .run("conntrack --count")
        .trim()
        .parse()
        .expect("a count");
    assert_eq!(drops, 0);
    // Each pod asks the firewall again every 0.9 s.
    assert!(
        entries <= 2 * (seconds + u64::from(PODS)),
        "{entries} conntrack entries"
    );
    let label = format!("{} {how}", with_commas(count.into()));
    line(&label, [seconds, drops, entries].map(|it| it.to_string()))
}

impl<'a> Crowd<'a> {
    fn new(path: &'a Path, port: u16) -> Self {
        let socket = bind(&path.server, Type::STREAM, (SERVER, port).into());
        socket.listen(16).expect("listening");
        let listener = socket.into();
        Self {
            path,
            listener,
            port,
        }
    }

    fn open(&self) -> io::Result<Ends> {
        Ok((self.path.connect(self.port)?, self.listener.accept()?.0))
    }

    /// Each pod opens `each`, and uses them once those of all pods are open.
    fn hold(&self, pods: &[Pod], each: u32, all_open: &(dyn Fn() + Sync)) {
        let Some((pod, others)) = pods.split_first() else {
            return all_open();
        };
        let first = others.len() as u32 * each;
        let (opened, used) = (std::sync::Barrier::new(2), std::sync::Barrier::new(2));
        let work = || {
            // Descriptors of its own, as a pod's process has.
            let ends = unshare(CloneFlags::CLONE_FILES)
                .map_err(io::Error::from)
                .and_then(|()| {
                    (0..each)
                        .map(|_| self.open())
                        .collect::<io::Result<Vec<Ends>>>()
                });
            opened.wait();
            used.wait();
            exchange(&ends?, first..first + each)
        };
        thread::scope(|scope| {
            let worker = scope.spawn(|| pod.enter(work));
            opened.wait();
            let rest = scope.spawn(|| self.hold(others, each, all_open)).join();
            used.wait();
            worker
                .join()
                .expect("a pod's thread")
                .expect("a held connection");
            rest.expect("the other pods");
        });
    }

    /// The server closes first, so that the client's ports are not held in TIME_WAIT.
    fn short(&self, number: u32) -> io::Result<()> {
        let ends = [self.open()?];
        exchange(&ends, number..number + 1)?;
        let [(mut client, server)] = ends;
        drop(server);
        assert_eq!(client.read(&mut [0])?, 0);
        Ok(())
    }
}

/// Sends each connection's number one way and then the other, on all before any is read.
fn exchange(connections: &[Ends], numbers: Range<u32>) -> io::Result<()> {
    let ways: [fn(&Ends) -> [&TcpStream; 2]; 2] = [|it| [&it.0, &it.1], |it| [&it.1, &it.0]];
    for way in ways {
        let numbered = || connections.iter().map(way).zip(numbers.clone());
        for ([mut sender, _], number) in numbered() {
            sender.write_all(&number.to_be_bytes())?;
        }
        for ([_, mut receiver], number) in numbered() {
            let mut bytes = [0; 4];
            receiver.read_exact(&mut bytes)?;
            assert_eq!(u32::from_be_bytes(bytes), number, "a crossed message");
        }
    }
    Ok(())
}
