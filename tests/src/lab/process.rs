//! Programs and threads that end with their owner.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    os::fd::AsFd,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
};

use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{wait_for, wait_until};
use crate::needs;

/// Runs `command` to its end and returns what it printed. Panics unless it succeeds.
#[track_caller]
pub fn run(command: &mut Command, input: &str) -> String {
    needs::require(command.get_program());
    command.stdin(Stdio::piped());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => panic!("cannot start {command:?}: {error}"),
    };
    let mut stdin = child.stdin.take().expect("stdin is piped");
    // A program that fails before it reads is reported by its status.
    let _ = stdin.write_all(input.as_bytes());
    drop(stdin);
    let output = child.wait_with_output().expect("the child's output");
    assert!(
        output.status.success(),
        "{command:?}: {}\n{input}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Splits `line` at white space, and [`run`]s the `command` for its first word with the rest.
#[track_caller]
pub fn run_line(line: &str, command: impl FnOnce(&str) -> Command) -> String {
    let mut words = line.split_whitespace();
    run(command(words.next().expect("a program")).args(words), "")
}

/// Prints the last `count` lines of a log, for the output of a test that fails.
pub(crate) fn show_tail(title: &str, log: &str, count: usize) {
    let lines: Vec<_> = log.lines().collect();
    let tail = &lines[lines.len().saturating_sub(count)..];
    eprintln!("── {title}\n{}", tail.join("\n"));
}

/// A program in the background, killed on drop.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Starts a [`Host::command`](super::Host::command), and appends its output to `log`.
    #[track_caller]
    pub fn start(mut command: Command, log: &Path) -> Self {
        let file = File::options().create(true).append(true).open(log);
        let file = file.expect("a log file");
        command.stdin(Stdio::null());
        command.stdout(file.try_clone().expect("a descriptor"));
        command.stderr(file);
        let shown = format!("{command:?}");
        match spawn_from_lasting_thread(command) {
            Ok(child) => Self {
                child,
                log: log.to_owned(),
            },
            Err(error) => panic!("cannot start {shown}: {error}"),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// `None` while it runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("the child's status")
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once the child is reaped, its id may be someone else's.
        if self.exit_status().is_none() {
            kill(Pid::from_raw(self.id().cast_signed()), signal).expect("a signal to a child");
        }
    }

    /// Stops it and its descendants, and waits until every thread stands still.
    #[track_caller]
    pub fn freeze(&mut self) {
        let threads = self.signal_family(Signal::SIGSTOP);
        wait_until("the process is frozen", || {
            let mut states = threads
                .iter()
                .map(|it| fs::read_to_string(it.join("status")));
            states.all(|state| {
                state.map_or(true, |it| {
                    it.contains("(stopped)") || it.contains("(zombie)")
                })
            })
        });
    }

    pub fn thaw(&mut self) {
        self.signal_family(Signal::SIGCONT);
    }

    /// Gives the folders in `/proc` of all their threads.
    fn signal_family(&mut self, signal: Signal) -> Vec<PathBuf> {
        assert_eq!(self.exit_status(), None, "{}", self.log());
        let (mut ids, mut threads) = (vec![self.id().cast_signed()], Vec::new());
        while let Some(id) = ids.pop() {
            let _ = kill(Pid::from_raw(id), signal);
            let tasks = fs::read_dir(format!("/proc/{id}/task"))
                .into_iter()
                .flatten();
            for thread in tasks.flatten().map(|it| it.path()) {
                let children = fs::read_to_string(thread.join("children")).unwrap_or_default();
                ids.extend(children.split_whitespace().flat_map(str::parse::<i32>));
                threads.push(thread);
            }
        }
        threads
    }

    /// Sends SIGTERM and waits.
    #[track_caller]
    pub fn terminate(mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        wait_for("the process ends on SIGTERM", || self.exit_status())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The parent-death signal fires when the spawning *thread* ends, so one that never ends spawns.
fn spawn_from_lasting_thread(command: Command) -> io::Result<Child> {
    type Order = (Command, mpsc::Sender<io::Result<Child>>);
    static ORDERS: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
        let (orders, inbox) = mpsc::channel::<Order>();
        thread::spawn(move || {
            for (mut command, reply) in inbox {
                let _ = reply.send(command.spawn());
            }
        });
        orders
    });
    let (reply, spawned) = mpsc::channel();
    ORDERS.send((command, reply)).expect("the spawner lives");
    spawned.recv().expect("the spawner answers")
}

/// A thread that repeats a short step until it is dropped.
pub struct Worker {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub fn repeat(mut step: impl FnMut() + Send + 'static) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let thread = Some(thread::spawn(move || {
            while !stopped.load(Ordering::Relaxed) {
                step();
            }
        }));
        Self { stop, thread }
    }

    /// Calls `serve` whenever `socket` has something to read.
    pub fn on_readable<S>(socket: S, mut serve: impl FnMut(&S) + Send + 'static) -> Self
    where
        S: AsFd + Send + 'static,
    {
        Self::repeat(move || {
            if poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], 20u8) == Ok(1) {
                serve(&socket);
            }
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        let outcome = self.thread.take().map(JoinHandle::join);
        if let Some(Err(panic)) = outcome
            && !thread::panicking()
        {
            std::panic::resume_unwind(panic);
        }
    }
}

pub fn find_program(name: &str) -> PathBuf {
    needs::require_declared(name);
    let path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = env::split_paths(&path).map(|folder| folder.join(name));
    let found = candidates.find(|program| program.is_file());
    found.unwrap_or_else(|| panic!("{name} is missing: run the tests with `cargo xtask test`"))
}
