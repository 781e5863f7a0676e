//! A cloud's metadata and DNS addresses that elsewhere may be ordinary hosts, such as a tailnet's peers.
//!
//! The firmware says which cloud the node is in, so nothing is sent to find out.

use std::{fs, net::IpAddr};

use crate::resolver;

const VENDOR: &str = "/sys/class/dmi/id/sys_vendor";
const ALIBABA: [&str; 4] = [
    "100.100.100.200",
    "fd00:100::100:200",
    "100.100.2.136",
    "100.100.2.138",
];

pub fn service_addresses() -> Vec<IpAddr> {
    match fs::read_to_string(VENDOR).unwrap_or_default().trim() {
        "Alibaba Cloud" => ALIBABA.into_iter().flat_map(str::parse).collect(),
        "Amazon EC2" => {
            let servers = resolver::servers_of_resolv_conf().into_iter();
            servers.map(|it| it.ip()).filter(is_vpc_resolver).collect()
        }
        _ => Vec::new(),
    }
}

/// AWS puts it two past the start of the VPC's range, which is a /28 or wider.
fn is_vpc_resolver(server: &IpAddr) -> bool {
    matches!(server, IpAddr::V4(address) if address.to_bits() % 16 == 2)
}
