//! The binary is four programs, told apart by the name that it is called by.

use std::{env, os::fd::BorrowedFd, path::Path, process::ExitCode};

use anyhow::{Context, Result};
use byway_agent::{nri, views::Node};
use byway_datapath::Pins;
use byway_io::{data::DataDir, state::StateDir};
use clap::{Command, CommandFactory, Parser};
use rustix::io::{FdFlags, fcntl_setfd};

use super::{Cli, DATA_DIR, PIN_DIR, STATE_DIR, completion, examples, plugin, run_byway};

const NRI_SOCKET: i32 = 3;

/// Those that people call.
pub fn all() -> [Command; 2] {
    [Cli::command(), plugin::Cli::command()]
}

pub fn run() -> Result<ExitCode> {
    let mut words = env::args_os();
    let called = words.next().unwrap_or_default();
    match Path::new(&called).file_name().and_then(|it| it.to_str()) {
        Some(plugin::NAME) => plugin::run(parse()),
        Some(completion::KUBECTL_HELPER) => {
            let words: Vec<_> = words.map(|it| it.to_string_lossy().into_owned()).collect();
            completion::answer_kubectl(plugin::Cli::command(), &words)
        }
        Some(nri::NAME) => {
            // SAFETY: the runtime passes its socket as this descriptor, and nothing else here uses it.
            let inherited = unsafe { BorrowedFd::borrow_raw(NRI_SOCKET) };
            // A standby must not keep it open.
            fcntl_setfd(inherited, FdFlags::CLOEXEC)
                .context("this is an NRI plugin, which only the container runtime starts")?;
            let node = Node::new(
                StateDir::new(STATE_DIR.as_ref()),
                Pins::new(PIN_DIR.as_ref()),
            );
            let socket = inherited.try_clone_to_owned()?.into();
            nri::serve(socket, called.into(), node, DataDir::new(DATA_DIR.as_ref()))?;
            Ok(ExitCode::SUCCESS)
        }
        _ => run_byway(parse()),
    }
}

fn parse<T: Parser>() -> T {
    let matches = examples::add_to(T::command()).get_matches();
    T::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}
