//! `byway doctor`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use byway_agent::{
    doctor,
    doctor::{Diagnosis, Finding, Grade},
    views::Node,
};
use byway_config::problem::Place;

use super::{
    block_on,
    output::{self, Format, plain},
};

#[derive(clap::Args)]
pub struct Args {
    /// Judge the routes and exits of this file or directory against the node [default: the agent's]
    #[arg(long, value_name = "PATH")]
    config: Option<PathBuf>,
}

pub fn run(args: &Args, node: &Node, format: Format) -> Result<ExitCode> {
    let facts = block_on(async { Ok(doctor::gather(node, args.config.as_deref()).await) })?;
    let diagnosis = doctor::diagnose(&facts);
    match format {
        Format::Json => output::print_json(&diagnosis)?,
        Format::Text => output::print(&text(&diagnosis))?,
    }
    Ok(if diagnosis.ok {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

pub fn text(diagnosis: &Diagnosis) -> String {
    let mut lines = Vec::new();
    for finding in &diagnosis.findings {
        let Finding { check, place, .. } = finding;
        let grade = match finding.grade {
            Grade::Error => "error",
            Grade::Warning => "warning",
            Grade::Skipped => "skipped",
            Grade::Ok => "ok",
        };
        lines.push(format!("{grade:<9}{check:<14}{}", finding.message));
        let place = (*place != Place::default()).then(|| format!("in: {place}"));
        let fix = finding.fix.as_ref().map(|fix| format!("fix: {fix}"));
        lines.extend((place.iter().chain(&fix)).map(|line| format!("{:23}{line}", "")));
    }
    let findings = diagnosis.findings.iter();
    lines.push(match findings.filter(|it| it.grade.is_problem()).count() {
        0 => "found no problem".to_owned(),
        1 => "found 1 problem".to_owned(),
        count => format!("found {count} problems"),
    });
    let lines: Vec<String> = lines.iter().map(|line| plain(line)).collect();
    lines.join("\n")
}
