//! tinyproxy on the lab's internet, for byway's own requests by `HTTPS_PROXY`.

use std::{fs, net::SocketAddr};

use crate::{
    http,
    lab::{Lab, Process, wait_until},
};

/// It demands the user name and the password.
pub fn tinyproxy(lab: &Lab, at: SocketAddr, (user, password): (&str, &str)) -> Process {
    let settings = lab.dir().join("tinyproxy.conf");
    let (address, port) = (at.ip(), at.port());
    let text = format!("Port {port}\nListen {address}\nTimeout 600\nBasicAuth {user} {password}\n");
    fs::write(&settings, text).expect("tinyproxy's settings");
    let mut command = lab.internet.command("tinyproxy");
    command.arg("-d").arg("-c").arg(settings);
    let proxy = lab.internet.spawn("tinyproxy", command);
    wait_until("the proxy listens", || {
        http::connect(&lab.internet, at).is_ok()
    });
    proxy
}
