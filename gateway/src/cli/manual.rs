//! `byway man`: a page for each command, from the same definitions as `--help`.

use std::{fs, path::Path, process::ExitCode};

use anyhow::{Context, Result};
use clap::Command;
use clap_mangen::{
    Man,
    roff::{Roff, bold, roman},
};

use super::examples;

const SOURCE: &str = concat!("byway ", env!("CARGO_PKG_VERSION"));

pub fn write(directory: &Path, programs: [Command; 2]) -> Result<ExitCode> {
    let failure = || format!("cannot write to {}", directory.display());
    fs::create_dir_all(directory).with_context(failure)?;
    for program in programs {
        let mut program = program.disable_help_subcommand(true);
        program.build();
        let commands = program.get_subcommands().filter(|it| !it.is_hide_set());
        for command in commands.chain([&program]) {
            let man = Man::new(command.clone()).source(SOURCE);
            let mut page = Vec::new();
            man.render(&mut page)?;
            examples_section(command.get_bin_name().unwrap_or(command.get_name()))
                .to_writer(&mut page)?;
            fs::write(directory.join(man.get_filename()), page).with_context(failure)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn examples_section(command: &str) -> Roff {
    let mut section = Roff::new();
    section.control("SH", ["EXAMPLES"]);
    for (purpose, line) in examples::of(command) {
        section.control("TP", []).text([roman(*purpose)]);
        section.text([bold(*line)]);
    }
    section
}
