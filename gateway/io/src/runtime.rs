//! The process's threads. Each runs one async runtime, and ARCHITECTURE.md says why they are apart.

use std::{io, panic, process, sync::Mutex, thread};

use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::mpsc,
    task::{LocalSet, spawn_local},
};

/// `EX_SOFTWARE`.
const PANIC_EXIT_CODE: i32 = 70;

/// Those beside the main one. Each starts when it is first used.
#[derive(Clone, Copy)]
pub enum Thread {
    /// The API server, files, Secrets and WireGuard devices.
    Sources,
    /// What must answer on time: exits' probes, and the HTTP ports.
    Checks,
    /// Walks of the kernel's maps, for readers.
    Views,
    /// Proxied connections.
    Relay,
}

type Job = Box<dyn FnOnce() + Send>;
type Started = (Handle, mpsc::UnboundedSender<Job>);

static STARTED: Mutex<[Option<Started>; 4]> = Mutex::new([const { None }; 4]);

impl Thread {
    pub fn handle(self) -> io::Result<Handle> {
        Ok(self.start()?.0)
    }

    /// The future is made on the thread, so it need not be `Send`.
    pub fn run(self, work: impl AsyncFnOnce() + Send + 'static) -> io::Result<()> {
        let job = Box::new(move || drop(spawn_local(work())));
        let sent = self.start()?.1.send(job);
        sent.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    /// Drops its tasks, and those that it is given later.
    pub fn stop(self) {
        let mut all = crate::lock(&STARTED);
        if let Some((_, jobs)) = &mut all[self as usize] {
            *jobs = mpsc::unbounded_channel().0;
        }
    }

    fn start(self) -> io::Result<Started> {
        let mut all = crate::lock(&STARTED);
        if let Some(started) = &all[self as usize] {
            return Ok(started.clone());
        }
        let (runtime, (jobs, mut inbox)) = (for_one_thread()?, mpsc::unbounded_channel::<Job>());
        let started = (runtime.handle().clone(), jobs);
        let name = ["sources", "checks", "views", "relay"][self as usize];
        thread::Builder::new()
            .name(name.to_owned())
            .spawn(move || {
                LocalSet::new().block_on(&runtime, async {
                    while let Some(job) = inbox.recv().await {
                        job();
                    }
                });
            })?;
        Ok(all[self as usize].insert(started).clone())
    }
}

pub fn for_one_thread() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// tokio would catch a task's panic, and the process would go on without that task.
pub fn exit_on_any_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit(PANIC_EXIT_CODE);
    }));
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command, time::Duration};

    use super::*;

    #[test]
    fn a_panic_in_a_task_of_another_thread_ends_the_process() {
        const IS_CHILD: &str = "BYWAY_TEST_PANIC";
        if env::var_os(IS_CHILD).is_some() {
            exit_on_any_panic();
            Thread::Sources.run(async || panic!("on purpose")).unwrap();
            return thread::sleep(Duration::from_secs(20));
        }
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--nocapture", "a_panic_in"]).env(IS_CHILD, "1");
        let output = child.output().unwrap();
        assert_eq!(output.status.code(), Some(PANIC_EXIT_CODE));
        assert!(String::from_utf8_lossy(&output.stderr).contains("on purpose"));
    }
}
