//! The ranges from which a CNI gives pods their addresses, read from its own objects.

use hyper::Request;
use ipnet::IpNet;
use serde_json::Value;

use crate::client::{Connection, Failure};

const CALICO_POOLS: &str = "/apis/crd.projectcalico.org/v1/ippools";
/// Where a Calico with no API server of its own keeps them.
const CALICO_V3_POOLS: &str = "/apis/projectcalico.org/v3/ippools";
const CILIUM_SETTINGS: &str = "/api/v1/namespaces/kube-system/configmaps/cilium-config";
const CILIUM_POOLS: &str = "/apis/cilium.io/v2alpha1/ciliumpodippools";
const OPENSHIFT_NETWORK: &str = "/apis/config.openshift.io/v1/networks/cluster";

/// Nobody chose this pool, and most private networks lie in it. To spare all of it would send their
/// routes direct, so only the parts that nodes hold are spared, as their CiliumNodes list them.
const CILIUM_DEFAULT_POOL: &str = "10.0.0.0/8";

pub struct Pools {
    pub pods: Vec<IpNet>,
    pub services: Vec<IpNet>,
}

pub async fn read(connection: &mut Connection) -> Result<Pools, Failure> {
    let mut calico = get(connection, CALICO_POOLS).await?;
    if calico.is_null() {
        calico = get(connection, CALICO_V3_POOLS).await?;
    }
    let specs = items(&calico["items"]).map(|pool| &pool["spec"]);
    let specs = specs.filter(|spec| is_for_pods(spec));
    let mut pods: Vec<_> = specs.flat_map(|spec| ranges_in(&spec["cidr"])).collect();

    let cilium = get(connection, CILIUM_SETTINGS).await?;
    pods.extend(cluster_pool(&cilium["data"]));
    for pool in items(&get(connection, CILIUM_POOLS).await?["items"]) {
        let lists = ["ipv4", "ipv6"].map(|family| &pool["spec"][family]["cidrs"]);
        pods.extend(lists.into_iter().flat_map(items).flat_map(ranges_in));
    }

    let openshift = &get(connection, OPENSHIFT_NETWORK).await?["spec"];
    let networks = items(&openshift["clusterNetwork"]);
    pods.extend(networks.flat_map(|network| ranges_in(&network["cidr"])));
    let services = items(&openshift["serviceNetwork"]);
    let services = services.flat_map(ranges_in).collect();
    Ok(Pools { pods, services })
}

/// A pool that no node uses is how Calico is told not to masquerade traffic to an outside network.
fn is_for_pods(spec: &Value) -> bool {
    let uses: Vec<_> = items(&spec["allowedUses"]).collect();
    spec["disabled"] != true && spec["nodeSelector"] != "!all()" && uses != ["LoadBalancer"]
}

fn cluster_pool(settings: &Value) -> impl Iterator<Item = IpNet> {
    ["cluster-pool-ipv4-cidr", "cluster-pool-ipv6-cidr"]
        .into_iter()
        .filter(|_| settings["ipam"] == "cluster-pool")
        .flat_map(|key| ranges_in(&settings[key]))
        .filter(|range| range.to_string() != CILIUM_DEFAULT_POOL)
}

/// From the API server's cache. Null if it is forbidden or not there.
async fn get(connection: &mut Connection, path: &str) -> Result<Value, Failure> {
    let request = Request::get(format!("{path}?resourceVersion=0"))
        .body(Vec::new())
        .map_err(kube::Error::HttpError)?;
    let get = async |client: kube::Client| client.request(request).await;
    match connection.ask(get).await {
        Err(failure) if failure.is_unavailable() => Ok(Value::Null),
        answer => answer,
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Of a string, split at commas and spaces. A range of everything, with which kube-proxy's
/// masquerading is turned off, is no pod range.
pub fn ranges_in(list: &Value) -> impl Iterator<Item = IpNet> {
    let ranges = list.as_str().unwrap_or_default().split([',', ' ']);
    ranges
        .filter_map(|range| range.trim().parse::<IpNet>().ok())
        .filter(|range| range.prefix_len() > 0)
        .map(|range| range.trunc())
}
