//! Real proxies. All but tinyproxy are at a site behind the lab's internet.
//!
//! ```text
//! node ── internet ──veth── site: the proxy at 10.99.N.2
//!                                 servers at PRIVATE_NET, which only the proxy can reach
//!                                 a resolver that knows their names, which only the proxy asks
//! ```

mod authority;
mod puppet;
mod squid;
mod tinyproxy;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
};

pub use self::{
    authority::{Authority, KeyPair},
    puppet::{Puppet, read_head},
    squid::{Squid, SquidRules},
    tinyproxy::tinyproxy,
};
use crate::lab::{
    Dns, Dual, Family, Host, Lab, Process,
    addresses::{PRIVATE, PRIVATE_NET},
    wait_until,
};

/// It and every name one label below `example.net` lead to [`PRIVATE`], at a site.
pub const API: &str = "api.example.net";
pub const HTTP_PORT: u16 = 3128;
pub const HTTPS_PORT: u16 = 3129;
pub const SOCKS_PORT: u16 = 1080;

pub struct Site {
    /// Its name is `siteN`. Start servers here.
    pub host: Host,
    pub address: Dual,
    pub dns: Dns,
    /// In the lab's own `/run`, so only hosts see it.
    folder: PathBuf,
}

impl Site {
    pub fn new(lab: &Lab, number: u8) -> Self {
        let name = format!("site{number}");
        let host = lab.host(&name);
        let address = Dual::new([10, 99, number, 1], [0xfd00, 0x99, number.into()]).sibling(2);
        lab.internet.become_gateway(&name, &host, address);
        host.answer_for(PRIVATE_NET);
        host.set_resolv_conf("nameserver 127.0.0.1\n");
        let dns = Dns::start(&host, (Ipv4Addr::LOCALHOST, 53).into());
        dns.set("*.example.net", &[PRIVATE.v4.into()]);
        let folder = Path::new("/run").join(&name);
        host.run(&format!("mkdir {}", folder.display()));
        Self {
            host,
            address,
            dns,
            folder,
        }
    }

    pub fn at(&self, port: u16) -> SocketAddr {
        self.address.at(Family::V4, port)
    }

    /// For `proxy:`, where Squid or a [`Puppet`] listens.
    pub fn http_url(&self) -> String {
        format!("http://{}", self.at(HTTP_PORT))
    }

    pub fn socks_url(&self) -> String {
        format!("socks5://{}", self.at(SOCKS_PORT))
    }

    /// With a user name and a password, it demands them.
    pub fn microsocks(&self, login: Option<(&str, &str)>) -> Process {
        let mut command = self.host.command("microsocks");
        command.args(["-i", "::", "-p", &SOCKS_PORT.to_string()]);
        command.args(
            login
                .into_iter()
                .flat_map(|(user, password)| ["-u", user, "-P", password]),
        );
        self.listening(self.host.spawn("microsocks", command), SOCKS_PORT)
    }

    /// Unlike microsocks and Squid, Dante passes on a half-close. It refuses port 25.
    pub fn dante(&self) -> Process {
        let config = format!(
            "logoutput: stderr
             internal: {} port = {SOCKS_PORT}
             external: {}
             clientmethod: none
             socksmethod: none
             client pass {{ from: 0/0 to: 0/0 }}
             socks block {{ from: 0/0 to: 0/0 port = 25 }}
             socks pass {{ from: 0/0 to: 0/0 }}\n",
            self.address.v4, self.address.v4
        );
        let mut command = self.unprivileged("danted");
        command.arg("-f").arg(self.write("danted.conf", &config));
        command.arg("-p").arg(self.folder.join("danted.pid"));
        self.listening(self.host.spawn("dante", command), SOCKS_PORT)
    }

    /// Drops all that comes for the site, until [`Site::revive`].
    pub fn go_silent(&self) {
        self.host.nft("table inet silence { chain arriving { type filter hook input priority 0; iifname eth0 meta l4proto tcp drop; }; }");
    }

    pub fn revive(&self) {
        self.host.nft("delete table inet silence");
    }

    /// A server that finds itself root changes its user, and would then outlive a killed test. It
    /// also gets process ids and a `/dev/shm` of its own, so its helpers and segments go with it.
    fn unprivileged(&self, program: &str) -> Command {
        crate::needs::require(program);
        let mut command = self.host.command("unshare");
        command.args(["--mount", "--pid", "--fork", "--kill-child", "sh", "-c"]);
        command.arg(r#"mount -t tmpfs none /dev/shm && exec unshare --map-user=65534 --map-group=65534 "$@""#);
        command.args(["sh", program]);
        command
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.folder.join(name);
        self.host
            .enter(|| std::fs::write(&path, text))
            .expect("a file at the site");
        path
    }

    fn listening(&self, mut server: Process, port: u16) -> Process {
        wait_until("the proxy listens", || {
            assert_eq!(server.exit_status(), None, "{}", server.log());
            self.host.is_listening(port)
        });
        server
    }
}
