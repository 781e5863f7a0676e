//! What matters of each watched object. A change to anything else goes unnoticed.

use std::net::IpAddr;

use byway_config::Service;
use byway_core::{
    cluster::{ConfigMap, NodeFacts},
    endpoints::pods::Pod,
};
use ipnet::IpNet;
use k8s_openapi::api::core::v1 as api;
use serde_json::Value;

/// On a static pod's mirror: the uid that the kubelet gives the container runtime.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
const OVN_GATEWAY_ANNOTATION: &str = "k8s.ovn.org/l3-gateway-config";
/// Where CNIs record the address at which other nodes reach this one. The status may lack it.
const ADDRESS_ANNOTATIONS: [&str; 4] = [
    "flannel.alpha.coreos.com/public-ip",
    "flannel.alpha.coreos.com/public-ipv6",
    "projectcalico.org/IPv4Address",
    "projectcalico.org/IPv6Address",
];

#[derive(Clone, Default, PartialEq)]
pub struct OwnNode {
    pub facts: NodeFacts,
    /// In the order of the Node's list.
    pub taint_keys: Vec<String>,
}

/// `kubectl create configmap --from-file` puts a file that is not UTF-8 under `binaryData`.
pub fn configmap(object: api::ConfigMap) -> Option<ConfigMap> {
    let binary = object
        .binary_data
        .into_iter()
        .flatten()
        .map(|(key, bytes)| (key, String::from_utf8_lossy(&bytes.0).into_owned()));
    Some(ConfigMap {
        uid: object.metadata.uid.unwrap_or_default(),
        version: object.metadata.resource_version.unwrap_or_default(),
        keys: object.data.into_iter().flatten().chain(binary).collect(),
    })
}

pub fn service(object: api::Service) -> Option<Service> {
    if object.spec?.type_? != "ExternalName" {
        return None;
    }
    let metadata = object.metadata;
    let mut annotations = metadata.annotations?;
    annotations.retain(|key, _| Service::reads(key));
    (!annotations.is_empty()).then(|| Service {
        uid: metadata.uid.unwrap_or_default(),
        namespace: metadata.namespace.unwrap_or_default(),
        name: metadata.name.unwrap_or_default(),
        annotations,
    })
}

pub fn pod(object: api::Pod) -> Option<Pod> {
    let (metadata, status) = (object.metadata, object.status.unwrap_or_default());
    let spec = object.spec.unwrap_or_default();
    if spec.host_network == Some(true)
        || matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))
    {
        return None;
    }
    let mirrored = metadata
        .annotations
        .and_then(|mut annotations| annotations.remove(MIRROR_ANNOTATION));
    let addresses = status.pod_ips.into_iter().flatten();
    let network_ready = (status.conditions.into_iter().flatten())
        .find(|it| it.type_ == "PodReadyToStartContainers" && it.status == "True");
    Some(Pod {
        uid: mirrored.or(metadata.uid).unwrap_or_default(),
        namespace: metadata.namespace.unwrap_or_default(),
        name: metadata.name.unwrap_or_default(),
        labels: metadata.labels.unwrap_or_default(),
        namespace_labels: None,
        // A static pod has none.
        service_account: Some(spec.service_account_name.unwrap_or_default()),
        addresses: addresses.filter_map(|it| it.ip.parse().ok()).collect(),
        network_ready_at: network_ready.and_then(|it| Some(it.last_transition_time?.0.as_second())),
        is_terminating: metadata.deletion_timestamp.is_some(),
    })
}

/// Its pod ranges and its addresses, also those that only its CNI records.
pub fn ranges_of(node: &api::Node) -> Vec<IpNet> {
    let annotation = |key| node.metadata.annotations.as_ref()?.get(key);
    let addresses = node.status.iter().flat_map(|it| &it.addresses).flatten();
    let addresses = (addresses.map(|it| &it.address))
        .chain(ADDRESS_ANNOTATIONS.into_iter().filter_map(annotation))
        // Calico adds the subnet's length.
        .filter_map(|text| text.split('/').next()?.parse::<IpAddr>().ok());
    let pod_ranges = node.spec.iter().flat_map(|it| &it.pod_cidrs).flatten();
    let pod_ranges = pod_ranges.filter_map(|range| range.parse::<IpNet>().ok());
    let pod_ranges = pod_ranges.filter(|range| range.prefix_len() > 0);
    pod_ranges
        .map(|range| range.trunc())
        .chain(addresses.map(IpNet::from))
        .collect()
}

pub fn node(object: api::Node) -> Option<OwnNode> {
    let ranges = ranges_of(&object);
    let spec = object.spec.unwrap_or_default();
    let taints = spec.taints.into_iter().flatten();
    let annotations = object.metadata.annotations.unwrap_or_default();
    Some(OwnNode {
        facts: NodeFacts {
            labels: object.metadata.labels.unwrap_or_default(),
            ranges,
            ovn_gateway_mode: annotations
                .get(OVN_GATEWAY_ANNOTATION)
                .and_then(|config| ovn_gateway_mode(config)),
        },
        taint_keys: taints.map(|taint| taint.key).collect(),
    })
}

fn ovn_gateway_mode(config: &str) -> Option<String> {
    let config: Value = serde_json::from_str(config).ok()?;
    Some(config["default"]["mode"].as_str()?.to_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn digest(object: Value) -> Option<Pod> {
        pod(serde_json::from_value(object).unwrap())
    }

    #[test]
    fn a_static_pod_is_known_by_the_uid_that_the_runtime_has() {
        let found = digest(json!({
            "metadata": {
                "uid": "of-the-mirror", "namespace": "a", "name": "b", "labels": {"app": "c"},
                "annotations": {MIRROR_ANNOTATION: "of-the-runtime"},
                "deletionTimestamp": "1970-01-01T00:02:00Z",
            },
            "status": {
                "podIPs": [{"ip": "10.0.0.2"}, {"ip": "fd00::2"}],
                "conditions": [
                    {"type": "Ready", "status": "True", "lastTransitionTime": "1970-01-01T00:00:09Z"},
                    {"type": "PodReadyToStartContainers", "status": "True",
                     "lastTransitionTime": "1970-01-01T00:01:00Z"},
                ],
            },
        }));
        let wanted = Pod {
            uid: "of-the-runtime".into(),
            namespace: "a".into(),
            name: "b".into(),
            labels: [("app".into(), "c".into())].into(),
            namespace_labels: None,
            service_account: Some(String::new()),
            addresses: vec!["10.0.0.2".parse().unwrap(), "fd00::2".parse().unwrap()],
            network_ready_at: Some(60),
            is_terminating: true,
        };
        assert_eq!(found, Some(wanted));
    }

    #[test]
    fn the_ovn_gateway_mode_comes_from_the_nodes_annotation() {
        let mode = |config: &str| {
            let object = json!({"metadata": {"annotations": {OVN_GATEWAY_ANNOTATION: config}}});
            let own = node(serde_json::from_value(object).unwrap()).unwrap();
            own.facts.ovn_gateway_mode
        };
        let shared = mode(r#"{"default":{"mode":"shared","bridge-id":"br-ex"}}"#);
        assert_eq!(shared.as_deref(), Some("shared"));
        assert_eq!(mode("not JSON"), None);
    }

    #[test]
    fn pods_with_no_address_of_their_own_are_left_out() {
        let on_host = json!({"spec": {"containers": [], "hostNetwork": true}});
        assert_eq!(digest(on_host), None);
        for (phase, is_kept) in [("Succeeded", false), ("Failed", false), ("Pending", true)] {
            let found = digest(json!({"status": {"phase": phase}}));
            assert_eq!(found.is_some(), is_kept, "{phase}");
        }
    }
}
