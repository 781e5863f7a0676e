//! Debian's Squid. It asks only its site's resolver, and has no peer, cache or pinger.

use std::path::PathBuf;

use super::{HTTP_PORT, HTTPS_PORT, KeyPair, Site};
use crate::lab::{Host, Process, find_program, run, wait_until};

/// By default it is as Squid ships, with CONNECT only to 443. It always denies `denied.example.net`.
#[derive(Clone, Copy, Default)]
pub struct SquidRules<'a> {
    pub any_port: bool,
    pub names_only: bool,
    /// The user name and the password that it demands.
    pub login: Option<(&'a str, &'a str)>,
    /// It demands this scheme, `ntlm` or `negotiate`, which nobody can satisfy.
    pub foreign_scheme: Option<&'a str>,
    /// It serves TLS too, at [`HTTPS_PORT`].
    pub certificate: Option<&'a KeyPair>,
    /// It demands a client certificate from this CA, in PEM.
    pub client_ca: Option<&'a str>,
    pub no_log: bool,
}

pub struct Squid {
    pub process: Process,
    host: Host,
    log: PathBuf,
}

impl Site {
    pub fn squid(&self, rules: SquidRules<'_>) -> Squid {
        // Set-up unpacks Squid's helpers and pages beside it.
        let root = find_program("squid").with_file_name("../..");
        let log = self.write("access.log", "");
        let root = root.display();
        let mut config = format!(
            "http_port {HTTP_PORT}
             visible_hostname squid.invalid
             dns_nameservers 127.0.0.1
             hosts_file none
             pinger_enable off
             pid_filename none
             netdb_filename none
             cache deny all
             cache_mem 0
             cache_log /dev/null
             max_filedescriptors 24000
             mime_table /dev/null
             icon_directory /run
             error_directory {root}/usr/share/squid-langpack/en
             err_page_stylesheet /dev/null
             unlinkd_program /bin/true
             logfile_daemon /bin/true
             http_upgrade_request_protocols OTHER allow all
             logformat brief %rm %ru %>Hs
             acl denied dstdomain -n denied.example.net
             acl numeric dstdom_regex -n ^[0-9.]+$ :
             acl tls port 443
             http_access deny denied\n"
        );
        let mut add = |line: String| config += &(line + "\n");
        add(match rules.no_log {
            true => "access_log none".to_owned(),
            false => format!("access_log stdio:{} brief", log.display()),
        });
        if !rules.any_port {
            add("http_access deny CONNECT !tls".to_owned());
        }
        if rules.names_only {
            add("http_access deny numeric".to_owned());
        }
        if let Some((user, password)) = rules.login {
            let hash = run(
                self.host
                    .command("openssl")
                    .args(["passwd", "-5", "-stdin"]),
                password,
            );
            let users = self.write("users", &format!("{user}:{hash}"));
            add(format!(
                "auth_param basic program {root}/usr/lib/squid/basic_ncsa_auth {}",
                users.display()
            ));
            add("auth_param basic casesensitive on".to_owned());
        }
        if let Some(scheme) = rules.foreign_scheme {
            add(format!("auth_param {scheme} program /bin/false"));
        }
        if rules.login.is_some() || rules.foreign_scheme.is_some() {
            add("acl known proxy_auth REQUIRED\nhttp_access deny !known".to_owned());
        }
        if let Some(pair) = rules.certificate {
            let pem = self.write("squid.pem", &format!("{}{}", pair.certificate, pair.key));
            let client_ca = rules.client_ca.map(|pem| self.write("clients.pem", pem));
            let demand = client_ca.map(|ca| format!("clientca={0} tls-cafile={0}", ca.display()));
            add(format!(
                "https_port {HTTPS_PORT} tls-cert={} {}",
                pem.display(),
                demand.unwrap_or_default()
            ));
        }
        add("http_access allow all".to_owned());

        let mut command = self.unprivileged("squid");
        command
            .args(["-N", "-d", "1", "-f"])
            .arg(self.write("squid.conf", &config));
        wait_until("the last Squid has gone", || {
            !self.host.is_listening(HTTP_PORT)
        });
        let port = rules.certificate.map_or(HTTP_PORT, |_| HTTPS_PORT);
        Squid {
            process: self.listening(self.host.spawn("squid", command), port),
            host: self.host.clone(),
            log,
        }
    }
}

impl Squid {
    /// `METHOD TARGET STATUS` for each request that has ended.
    pub fn requests(&self) -> Vec<String> {
        let log = self.host.read(&self.log.to_string_lossy());
        log.lines().map(str::to_owned).collect()
    }

    #[track_caller]
    pub fn wait_for_request(&self, line: &str) {
        let found = crate::lab::eventually(|| self.requests().into_iter().find(|it| it == line));
        assert!(
            found.is_some(),
            "no {line:?} in {:?}\n{}",
            self.requests(),
            self.process.log()
        );
    }
}
