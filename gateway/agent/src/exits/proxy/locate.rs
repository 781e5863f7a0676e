//! Finding a proxy's addresses by its name, ahead of the connections that need them.

use std::{
    fs, iter,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use byway_core::names::Upstream;
use byway_datapath::OwnSockets;

use crate::{resolver, resolver::Resolver};

pub const RETRY: Duration = Duration::from_secs(2);
const SHORTEST_LIFE: Duration = Duration::from_secs(5);
const LONGEST_LIFE: Duration = Duration::from_secs(60);

/// The addresses, and how long they hold. Cluster DNS may know no outside name, so the node's own
/// resolvers are asked after the agent's.
pub async fn locate(
    name: &str,
    agents: Vec<SocketAddr>,
    own_sockets: &OwnSockets,
) -> Result<(Vec<IpAddr>, Duration), String> {
    let listed = in_hosts_file(&fs::read_to_string("/etc/hosts").unwrap_or_default(), name);
    if !listed.is_empty() {
        return Ok((listed, SHORTEST_LIFE));
    }
    let mut all = vec![agents, resolver::servers_of_resolv_conf()];
    all.dedup();
    let domains = resolver::search_domains_of_resolv_conf().into_iter();
    let longer = domains
        .filter(|_| !name.contains('.'))
        .map(|domain| format!("{name}.{domain}"));
    let names: Vec<String> = longer.chain(iter::once(name.to_owned())).collect();
    let mut why = "no resolver knows it".to_owned();
    for servers in all {
        let resolver = Resolver::new(Upstream::plain(servers), own_sockets);
        for name in &names {
            let (mut addresses, mut life) = (Vec::new(), LONGEST_LIFE);
            for records in resolver.resolve(name).await {
                match records {
                    Ok(records) => {
                        life = life.min(records.ttl.unwrap_or(life));
                        addresses.extend(records.addresses);
                    }
                    Err(error) => why = error,
                }
            }
            if !addresses.is_empty() {
                addresses.sort();
                return Ok((addresses, life.max(SHORTEST_LIFE)));
            }
        }
    }
    Err(format!("cannot resolve {name}: {why}"))
}

fn in_hosts_file(text: &str, name: &str) -> Vec<IpAddr> {
    let address_on = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?.parse().ok()?;
        words
            .any(|word| word.eq_ignore_ascii_case(name))
            .then_some(address)
    };
    text.lines().filter_map(address_on).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hosts_file_gives_aliases_and_no_comments() {
        let text = "10.0.0.1 gate Proxy\n10.0.0.2 other # proxy\n#10.0.0.3 proxy\nfd00::4\tproxy\n";
        let found = super::in_hosts_file(text, "proxy");
        assert_eq!(format!("{found:?}"), "[10.0.0.1, fd00::4]");
    }
}
