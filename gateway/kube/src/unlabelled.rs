//! ConfigMaps that hold routes, and that agents ignore for want of the label.

use byway_config::{
    CONFIGMAP_LABEL, CONFIGMAP_LABEL_VALUE, LastGood, Origin, Source, codes,
    problem::{Place, Problem},
};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, ResourceExt, api::ListParams};

use crate::client::answer;

pub async fn find(client: Client, namespace: &str) -> anyhow::Result<Vec<Problem>> {
    let others =
        ListParams::default().labels(&format!("{CONFIGMAP_LABEL}!={CONFIGMAP_LABEL_VALUE}"));
    let listed = answer(Api::<ConfigMap>::namespaced(client, namespace).list(&others)).await?;
    let hint = |it: ConfigMap| {
        let name = it.name_any();
        let place = Place {
            configmap: Some(format!("{namespace}/{name}")),
            ..Place::default()
        };
        let message =
            "this ConfigMap has routes or exits, but agents ignore it, since it lacks their label";
        Problem::warning(codes::IGNORED_CONFIGMAP, place, message).with_fix(format!("run `kubectl -n {namespace} label --overwrite configmap {name} {CONFIGMAP_LABEL}={CONFIGMAP_LABEL_VALUE}`"))
    };
    Ok(listed
        .into_iter()
        .filter(holds_configuration)
        .map(hint)
        .collect())
}

fn holds_configuration(object: &ConfigMap) -> bool {
    object.data.iter().flatten().any(|(key, text)| {
        let source = Source {
            origin: Origin::File { path: key.clone() },
            text: text.clone(),
        };
        let config = byway_config::load(&[source], &[], &LastGood::default()).config;
        !config.routes.is_empty() || !config.exits.is_empty()
    })
}
