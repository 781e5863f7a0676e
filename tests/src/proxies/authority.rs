//! A private CA.

use std::{fs, path::PathBuf, process::Command};

use tempfile::TempDir;

use crate::lab::{Host, Process, run, wait_until};

pub struct Authority {
    /// In PEM.
    pub certificate: String,
    folder: TempDir,
}

/// In PEM.
#[derive(Clone)]
pub struct KeyPair {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let folder = TempDir::with_prefix("byway-ca-").expect("a temporary folder");
        let certificate = make(&folder, "ca", name, "").certificate;
        Self {
            certificate,
            folder,
        }
    }

    /// For a server or a client of this name.
    pub fn issue(&self, name: &str) -> KeyPair {
        let options = format!(
            "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{name}"
        );
        make(&self.folder, "leaf", name, &options)
    }

    /// Holds the CA's certificate.
    pub fn file(&self) -> PathBuf {
        self.folder.path().join("ca.crt")
    }

    /// A server of this name on port 443, whose page says `s_server`.
    pub fn serve_https(&self, host: &Host, name: &str) -> Process {
        let (pair, path) = (self.issue(name), self.folder.path().join(name));
        fs::write(&path, pair.certificate + &pair.key).expect("the server's key");
        let mut command = host.command("openssl");
        command.args(["s_server", "-www", "-accept", "443", "-cert"]);
        command.arg(path);
        let server = host.spawn("https", command);
        wait_until("the server listens", || host.is_listening(443));
        server
    }
}

fn make(folder: &TempDir, file: &str, name: &str, options: &str) -> KeyPair {
    let line = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
         -keyout {file}.key -out {file}.crt {options}"
    );
    run(
        Command::new("openssl")
            .args(line.split_whitespace())
            .current_dir(folder),
        "",
    );
    let read = |ending| {
        fs::read_to_string(folder.path().join(format!("{file}.{ending}")))
            .expect("openssl's output")
    };
    KeyPair {
        certificate: read("crt"),
        key: read("key"),
    }
}
