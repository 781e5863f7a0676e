//! What changes too seldom to be worth a watch from every node.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use byway_core::cluster::{Discovery, Update};
use ipnet::IpNet;
use k8s_openapi::api::{
    core::v1::{ConfigMap, Service},
    discovery::v1::EndpointSlice,
    networking::v1::ServiceCIDR,
};
use kube::{
    Api,
    api::{GetParams, ListParams},
};
use serde_json::Value;
use tokio::{
    net::lookup_host,
    sync::watch::{Receiver, Sender},
    time::{sleep, timeout},
};

use crate::{
    Deliver, backoff,
    backoff::Backoff,
    certificate, client,
    client::{Connection, Failure, host_of},
    pools,
    pools::ranges_in,
    watch::Watch,
};

const INTERVAL: Duration = Duration::from_secs(600);
/// A role may be granted just after the agent starts, and cluster DNS installed.
const SECOND_LOOK: Duration = Duration::from_secs(60);
const LOOKUP_INTERVAL: Duration = Duration::from_secs(30);
/// The routes wait for the first discovery, so a dead resolver must not hold it up for long.
const LOOKUP_TIME: Duration = Duration::from_secs(2);

/// Where distributions keep cluster DNS, by namespace and name. The first that has an address counts.
const DNS_SERVICES: [(&str, &str); 5] = [
    // NodeLocal DNSCache takes over the address of kube-dns, and adds this way past itself.
    ("kube-system", "kube-dns-upstream"),
    ("kube-system", "kube-dns"),
    ("kube-system", "rke2-coredns-rke2-coredns"),
    // Kubespray's, and that of CoreDNS's own chart.
    ("kube-system", "coredns"),
    ("openshift-dns", "dns-default"),
];

pub async fn repeat(mut known: Discovery, is_discovered: &Sender<bool>, deliver: Deliver<'_>) {
    let (mut backoff, mut interval) = (Backoff::default(), SECOND_LOOK);
    loop {
        let mut found = known.clone();
        let outcome = read_into(&mut found).await;
        if found != known {
            known = found.clone();
            deliver(Update::Discovery(found));
        }
        match outcome {
            Err(failure) => {
                tracing::debug!("cannot read the cluster's ranges: {failure}");
                backoff.wait_after(&failure).await;
            }
            Ok(()) => {
                is_discovered.send_replace(true);
                sleep(backoff::between(interval * 3 / 4, interval * 5 / 4)).await;
                (backoff, interval) = (Backoff::default(), INTERVAL);
            }
        }
    }
}

/// What is forbidden or not there keeps its last value.
async fn read_into(discovery: &mut Discovery) -> Result<(), Failure> {
    let mut connection = Connection::default();
    let (cached, cached_list) = (GetParams::any(), ListParams::default().match_any());

    discovery.cluster_dns = cluster_dns(&mut connection)
        .await?
        .or(discovery.cluster_dns);

    // Calico's may come from a server of its own, whose failure must not hide the rest.
    let (pools, outcome) = match pools::read(&mut connection).await {
        Ok(pools) => (pools, Ok(())),
        Err(failure) => {
            let (pods, services) = (
                discovery.pod_ranges.clone(),
                discovery.service_ranges.clone(),
            );
            (pools::Pools { pods, services }, Err(failure))
        }
    };
    let mut pod_ranges = BTreeSet::from_iter(pools.pods);
    let mut service_ranges = BTreeSet::from_iter(pools.services);
    let mut control_plane = BTreeSet::new();
    for name in ["kube-proxy", "kubeadm-config"] {
        let configmap = connection.ask(async |client| {
            let configmaps = Api::<ConfigMap>::namespaced(client, "kube-system");
            configmaps.get_with(name, &cached).await
        });
        let keys = optional(configmap.await)?.and_then(|configmap| configmap.data);
        for text in keys.iter().flat_map(|keys| keys.values()) {
            let settings: Value = serde_saphyr::from_str(text).unwrap_or_default();
            pod_ranges.extend(ranges_in(&settings["clusterCIDR"]));
            pod_ranges.extend(ranges_in(&settings["networking"]["podSubnet"]));
            service_ranges.extend(ranges_in(&settings["networking"]["serviceSubnet"]));
            let server = &settings["clusters"][0]["cluster"]["server"];
            let urls =
                [server, &settings["controlPlaneEndpoint"]].map(|it| it.as_str()?.parse().ok());
            control_plane.extend(urls.iter().flatten().map(|url| as_in_routes(host_of(url))));
        }
    }
    discovery
        .control_plane
        .retain(|host, _| control_plane.is_empty() || control_plane.contains(host));
    for host in control_plane {
        let found = timeout(LOOKUP_TIME, dialled(&[&host])).await.ok().flatten();
        let known = discovery.control_plane.entry(host).or_default();
        *known = found.unwrap_or(std::mem::take(known));
    }
    match certificate::names().await {
        Ok(names) => discovery.certified_names = names,
        Err(error) => tracing::debug!("cannot read the API server's certificate: {error:#}"),
    }
    let cidrs =
        connection.ask(async |client| Api::<ServiceCIDR>::all(client).list(&cached_list).await);
    let cidrs = optional(cidrs.await)?.into_iter().flatten();
    let cidrs = cidrs.filter_map(|cidr| cidr.spec?.cidrs).flatten();
    service_ranges.extend(cidrs.filter_map(|range| range.parse::<IpNet>().ok()));
    for (known, found) in [
        (&mut discovery.pod_ranges, pod_ranges),
        (&mut discovery.service_ranges, service_ranges),
    ] {
        if !found.is_empty() {
            *known = found.into_iter().collect();
        }
    }

    let slice = connection.ask(async |client| {
        let slices = Api::<EndpointSlice>::namespaced(client, "default");
        slices.get_with("kubernetes", &cached).await
    });
    if let Some(slice) = optional(slice.await)? {
        let endpoints = slice.endpoints.into_iter();
        let addresses = endpoints.flat_map(|endpoint| endpoint.addresses);
        discovery.api_endpoints = addresses.filter_map(|it| it.parse().ok()).collect();
    }
    outcome
}

async fn cluster_dns(connection: &mut Connection) -> Result<Option<IpAddr>, Failure> {
    for (namespace, name) in DNS_SERVICES {
        let service = connection.ask(async |client| {
            let services = Api::<Service>::namespaced(client, namespace);
            services.get_with(name, &GetParams::any()).await
        });
        let address = optional(service.await)?.and_then(|it| it.spec?.cluster_ip?.parse().ok());
        if address.is_some() {
            return Ok(address);
        }
    }
    Ok(None)
}

/// A watch for each node, so it begins only once it `is_wanted`.
pub async fn follow_dns_endpoints(mut is_wanted: Receiver<bool>, deliver: Deliver<'_>) {
    if is_wanted.wait_for(|it| *it).await.is_err() {
        return;
    }
    let services = DNS_SERVICES
        .iter()
        .filter(|it| it.0 == "kube-system")
        .map(|it| it.1);
    let addresses = |slice: EndpointSlice| {
        let addresses = slice.endpoints.into_iter().flat_map(|it| it.addresses);
        Some(Vec::from_iter(
            addresses.filter_map(|it| it.parse::<IpAddr>().ok()),
        ))
    };
    Watch::at(
        "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices",
        |_| (),
    )
    .labels(format!(
        "kubernetes.io/service-name in ({})",
        Vec::from_iter(services).join(",")
    ))
    .optional()
    .run(addresses, async |all, _| {
        deliver(Update::DnsEndpoints(
            all.values().flatten().copied().collect(),
        ))
    })
    .await;
}

fn optional<T>(answer: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match answer {
        Err(failure) if failure.is_unavailable() => Ok(None),
        answer => answer.map(Some),
    }
}

/// Asks only DNS, so it works while a route or an outage keeps the agent from the API server.
pub async fn follow_dialled(deliver: Deliver<'_>) {
    let (mut known, mut known_names) = (Vec::new(), None);
    loop {
        if let Ok(config) = client::config().await {
            let urls = config.proxy_url.iter().chain([&config.cluster_url]);
            let hosts: Vec<&str> = urls.map(host_of).collect();
            // Before the lookup, which a route over these names would take.
            let names = names_among(&hosts);
            if known_names.replace(names.clone()).as_ref() != Some(&names) {
                deliver(Update::DialledNames(names));
            }
            if let Some(found) = dialled(&hosts).await.filter(|found| *found != known) {
                known.clone_from(&found);
                deliver(Update::Dialled(found));
            }
        }
        sleep(LOOKUP_INTERVAL).await;
    }
}

fn names_among(hosts: &[&str]) -> Vec<String> {
    let names = hosts.iter().filter(|host| host.parse::<IpAddr>().is_err());
    names.map(|name| as_in_routes(name)).collect()
}

fn as_in_routes(host: &str) -> String {
    host.trim_end_matches('.').to_ascii_lowercase()
}

/// `None` if the first hop does not resolve. Behind a proxy, the API server's name need not.
async fn dialled(hosts: &[&str]) -> Option<Vec<IpAddr>> {
    let mut addresses = BTreeSet::new();
    for host in hosts {
        let found = lookup_host((*host, 0)).await;
        addresses.extend(found.into_iter().flatten().map(|address| address.ip()));
        if addresses.is_empty() {
            return None;
        }
    }
    Some(addresses.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_spelt_as_routes_spell_them_and_addresses_are_left_out() {
        let hosts = ["Proxy.Example.", "10.96.0.1", "fd00::1", "api.example"];
        assert_eq!(names_among(&hosts), ["proxy.example", "api.example"]);
    }
}
