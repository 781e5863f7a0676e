//! `byway bugreport`.

use std::{
    fs::{self, File},
    io::{self, IsTerminal},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow};
use byway_agent::{bugreport, bugreport::Part, views::Node};
use jiff::Timestamp;
use serde_json::json;

use super::{
    block_on,
    output::{self, Format, plain},
};

#[derive(clap::Args)]
pub struct Args {
    /// A new file, or `-` for standard output [default: byway-bugreport-TIME.tar.gz]
    #[arg(value_name = "PATH")]
    path: Option<PathBuf>,
}

pub fn run(args: Args, node: &Node, format: Format) -> Result<ExitCode> {
    let dated = || Timestamp::now().strftime("byway-bugreport-%Y%m%d-%H%M%S.tar.gz");
    let path = args.path.unwrap_or_else(|| dated().to_string().into());
    let is_stdout = path == Path::new("-");
    if is_stdout && io::stdout().is_terminal() {
        eprintln!(
            "error: a terminal would garble the archive; redirect it to a file, and leave out \
             `kubectl exec`'s -t"
        );
        return Ok(ExitCode::from(2));
    }
    let parts = block_on(async { Ok(bugreport::gather(node).await) })?;
    let summary = match format {
        Format::Json => {
            serde_json::to_string_pretty(&json!({"path": path.to_string_lossy(), "parts": parts}))?
        }
        Format::Text if is_stdout => bugreport::contents(&parts),
        Format::Text => {
            let path = plain(&path.to_string_lossy());
            format!("{}\n\nWrote {path}", bugreport::contents(&parts))
        }
    };
    if is_stdout {
        bugreport::write(&parts, io::stdout().lock()).context("cannot write the archive")?;
        eprintln!("{summary}");
    } else {
        save(&parts, &path)?;
        output::print(&summary)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn save(parts: &[Part], path: &Path) -> Result<()> {
    let failure = |cause: &dyn std::fmt::Display| {
        anyhow!(
            "cannot write {}: {cause}; name a new file, or `-` for standard output, as in \
             `kubectl exec POD -- byway bugreport - > report.tar.gz`",
            path.display()
        )
    };
    let mut options = File::options();
    let file = options.write(true).create_new(true).mode(0o600).open(path);
    bugreport::write(parts, file.map_err(|error| failure(&error))?).map_err(|error| {
        let _ = fs::remove_file(path);
        failure(&error)
    })
}
