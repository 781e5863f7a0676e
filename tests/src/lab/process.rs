//! Programs and threads that end with their owner.

use std::{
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

use super::wait_for;

/// Runs `command` to its end and returns what it printed. Panics unless it succeeds.
#[track_caller]
pub fn run(command: &mut Command, input: &str) -> String {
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
