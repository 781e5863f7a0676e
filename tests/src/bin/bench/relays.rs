//! The relays that are compared. Each has a lab of its own, with a like copy of the proxy:
//!
//! ```text
//! pod ── node (byway, or redsocks and an iptables REDIRECT) ── internet ── site (proxy, server)
//! ```

use std::any::Any;
use std::fs;

use byway_tests::lab::addresses::PRIVATE_NET;
use byway_tests::lab::{Host, Lab, Pod, wait_until};
use byway_tests::proxies::{Authority, HTTP_PORT, HTTPS_PORT, SOCKS_PORT, Site, SquidRules};

use crate::paths::{Path, SERVER, kubernetes_node};

const REDSOCKS_PORT: u16 = 12345;
const PROXY_NAME: &str = "proxy.corp.test";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proxy {
    Squid,
    SquidOverTls,
    Dante,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relay {
    Byway,
    Redsocks,
}

/// A path through one relay and one proxy.
pub struct Contender {
    /// The relay's process.
    pub process: u32,
    pub proxy: Proxy,
    pub node: Host,
    _running: [Box<dyn Any>; 3],
    pub path: Path,
}

impl Proxy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Squid => "Squid",
            Self::SquidOverTls => "Squid over TLS",
            Self::Dante => "Dante",
        }
    }

    /// Gives the running proxy, and the fields of an exit that leads to it.
    fn start(self, lab: &Lab, site: &Site) -> (Box<dyn Any>, String) {
        let rules = SquidRules {
            any_port: true,
            no_log: true,
            ..SquidRules::default()
        };
        let at = |url: String| format!("proxy: '{url}'");
        match self {
            Self::Squid => (Box::new(site.squid(rules)), at(site.http_url())),
            Self::Dante => (Box::new(site.dante()), at(site.socks_url())),
            Self::SquidOverTls => {
                let (ca, file) = (Authority::new("corp"), lab.dir().join("ca.crt"));
                fs::write(&file, &ca.certificate).expect("the CA's file");
                lab.dns.set(PROXY_NAME, &[site.address.v4.into()]);
                let squid = site.squid(SquidRules {
                    certificate: Some(&ca.issue(PROXY_NAME)),
                    ..rules
                });
                let exit = at(format!("https://{PROXY_NAME}:{HTTPS_PORT}"));
                let tls = format!("tls: {{file: {}}}", file.display());
                (Box::new(squid), format!("{exit}, {tls}"))
            }
        }
    }
}

impl Contender {
    pub fn new(relay: Relay, proxy: Proxy) -> Self {
        let lab = kubernetes_node();
        let (pod, site) = (lab.pod(), Site::new(&lab, 1));
        let (running_proxy, exit) = proxy.start(&lab, &site);
        let (name, (process, running_relay)) = match relay {
            Relay::Byway => ("byway", byway(&lab, &pod, &exit)),
            Relay::Redsocks => ("redsocks", redsocks(&lab, &site, proxy)),
        };
        Self {
            process,
            proxy,
            node: lab.node.clone(),
            path: Path::between(name, &pod, &site.host, SERVER).keeping(lab),
            _running: [running_relay, running_proxy, Box::new(site)],
        }
    }

    /// Its first two cells in a table.
    pub fn label(&self) -> String {
        format!("{} | {}", self.proxy.name(), self.path.name)
    }
}

fn byway(lab: &Lab, pod: &Pod, exit: &str) -> (u32, Box<dyn Any>) {
    let mut byway = lab.byway(&[]);
    byway.write_config(&format!(
        "exits: {{corp: {{{exit}}}}}\nroutes: [{{match: {}, via: corp}}]\n",
        PRIVATE_NET.v4
    ));
    byway.start();
    byway.wait_for_pod(pod);
    wait_until("the proxy is up", || byway.exits()[0].up);
    (byway.process().id(), Box::new(byway))
}

/// With its defaults, by which it splices, and no line in the log for each connection.
fn redsocks(lab: &Lab, site: &Site, proxy: Proxy) -> (u32, Box<dyn Any>) {
    let (kind, port) = match proxy {
        Proxy::Squid => ("http-connect", HTTP_PORT),
        Proxy::Dante => ("socks5", SOCKS_PORT),
        Proxy::SquidOverTls => panic!("redsocks speaks no TLS"),
    };
    let (node, file) = (&lab.node, lab.dir().join("redsocks.conf"));
    let config = format!(
        "base {{ log_info = off; log = stderr; daemon = off; redirector = iptables; }}
         redsocks {{ local_ip = 0.0.0.0; local_port = {REDSOCKS_PORT}; ip = {}; port = {port}; type = {kind}; }}\n",
        site.address.v4
    );
    fs::write(&file, config).expect("redsocks's configuration");
    let mut command = node.command("redsocks");
    command.arg("-c").arg(file);
    let mut process = node.spawn("redsocks", command);
    wait_until("redsocks listens", || {
        assert_eq!(process.exit_status(), None, "{}", process.log());
        node.is_listening(REDSOCKS_PORT)
    });
    node.run(&format!(
        "iptables -t nat -A PREROUTING -d {} -p tcp -j REDIRECT --to-ports {REDSOCKS_PORT}",
        PRIVATE_NET.v4
    ));
    (process.id(), Box::new(process))
}
