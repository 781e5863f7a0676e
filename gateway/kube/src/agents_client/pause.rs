//! Taking byway off some nodes, with no help from their agents.
//!
//! A label makes the DaemonSet withdraw the node's agent, and keeps it away through restarts, reboots
//! and upgrades. Once its pod is gone, a pod made from the same template runs `byway cleanup`.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, NodeSelectorRequirement, Pod, PodSpec, Toleration},
};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    AT_ONCE, AgentsClient, Failure, PAUSED, USUAL_NAMESPACE,
    node_list::{no_such_node, status_of},
};
use crate::{
    leases,
    uninstall::{
        AGENT, NOT_STOPPED, Outcome, PLATFORM_LABELS, POLL, Unfinished, in_agents_place, node_of,
        why_not_clean,
    },
};

const NAME: (&str, &str) = ("app.kubernetes.io/name", "byway");
const ALL_OURS: &str = "app.kubernetes.io/name=byway";
const COMPONENT: &str = "app.kubernetes.io/component";
const CLEANUP: &str = "cleanup";

enum Progress {
    Waiting(String),
    Failed(String),
    Clean,
}

struct Cleaning<'a> {
    agents: &'a AgentsClient,
    pods: Api<Pod>,
    template: Pod,
    progress: BTreeMap<String, Progress>,
    /// This run's pod on each node.
    cleaners: BTreeMap<String, String>,
}

impl AgentsClient {
    /// Cleans the nodes in `only`, or else all that can run the image. Running it again is harmless.
    /// Also says whether there is a DaemonSet, from which the nodes are then paused.
    pub async fn pause(
        &self,
        only: &[String],
        image: Option<String>,
        time_limit: Duration,
    ) -> Result<(Outcome, bool)> {
        let is_agents = |set: &DaemonSet| cleaner_like(set, None).is_some();
        let sets = self.find(ALL_OURS, false, is_agents).await?;
        let is_installed = !sets.is_empty();
        let set = &match (sets.into_iter().next(), &image) {
            (Some(set), _) => set,
            (None, Some(_)) => {
                charts_daemonset(self.namespace.as_deref().unwrap_or(USUAL_NAMESPACE))?
            }
            (None, None) => bail!(
                "{}. To clean nodes after it was deleted, give byway's --image",
                self.found_none("DaemonSet of agents")
            ),
        };
        let namespace = set.namespace().unwrap_or_default();
        let nodes = self.nodes_to_clean(set, only).await?;
        let waiting = |node: &String| (node.clone(), Progress::Waiting(NOT_STOPPED.to_owned()));
        let mut cleaning = Cleaning {
            agents: self,
            pods: Api::namespaced(self.client.clone(), &namespace),
            template: cleaner_like(set, image).context("the DaemonSet runs no agent")?,
            progress: nodes.iter().map(waiting).collect(),
            cleaners: BTreeMap::new(),
        };
        // Better to learn of a missing permission before any agent is stopped.
        let dry_run = async {
            cleaning.list().await?;
            cleaning.create(&nodes[0], true).await
        };
        (dry_run.await)
            .map_err(|why| anyhow!("nothing was changed, as no pod can be made to clean: {why}"))?;
        if is_installed {
            self.exclude_paused_nodes(set, &namespace).await?;
            self.label(&nodes).await.with_context(|| {
                format!("no node was cleaned, and those labelled {PAUSED} have no agent")
            })?;
        }

        let deadline = Instant::now() + time_limit;
        // The API server may be back before the time is up.
        while !cleaning.advance().await.unwrap_or(false) && Instant::now() < deadline {
            sleep(POLL).await;
        }
        let tidied = cleaning.remove_cleaners().await;
        let (mut cleaned, mut unfinished) = (BTreeSet::new(), Vec::new());
        for (node, progress) in cleaning.progress {
            match progress {
                Progress::Clean => cleaned.extend([node]),
                Progress::Waiting(reason) | Progress::Failed(reason) => {
                    unfinished.push(Unfinished { node, reason });
                }
            }
        }
        let released = leases::release_all(self.client.clone(), &namespace, Some(&cleaned)).await;
        let leftovers = [
            (tidied.err()).map(|why| format!("cannot remove the pods that cleaned: {why}")),
            (released.err()).map(|why| format!("cannot free the nodes' WireGuard keys: {why}")),
        ];
        let outcome = Outcome {
            finished: unfinished.is_empty(),
            nodes: nodes.len(),
            cleaned: cleaned.len(),
            unfinished,
            warnings: leftovers.into_iter().flatten().collect(),
        };
        Ok((outcome, is_installed))
    }

    async fn nodes_to_clean(&self, set: &DaemonSet, only: &[String]) -> Result<Vec<String>> {
        let nodes = self.node_labels().await;
        let mut nodes = nodes.map_err(|why| anyhow!("cannot list the nodes: {why}"))?;
        if let Some(unknown) = only.iter().find(|node| !nodes.contains_key(*node)) {
            bail!(no_such_node(unknown));
        }
        let selector = spec_of(set).and_then(|it| it.node_selector.clone());
        let selector = selector.unwrap_or_default();
        nodes.retain(|node, labels| {
            let fits = |key: &&str| {
                selector
                    .get(*key)
                    .is_none_or(|it| labels.get(*key) == Some(it))
            };
            only.contains(node) || (only.is_empty() && PLATFORM_LABELS.iter().all(fits))
        });
        ensure!(!nodes.is_empty(), "no node can run byway's image");
        Ok(nodes.into_keys().collect())
    }

    /// The chart's DaemonSet does already. For another this is a rollout, which costs no packet.
    async fn exclude_paused_nodes(&self, set: &DaemonSet, namespace: &str) -> Result<()> {
        let rule = NodeSelectorRequirement {
            key: PAUSED.to_owned(),
            operator: "DoesNotExist".to_owned(),
            values: None,
        };
        let affinity = spec_of(set).and_then(|it| it.affinity.clone()?.node_affinity);
        let before = affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution);
        let mut required = before.clone().unwrap_or_default();
        if required.node_selector_terms.is_empty() {
            required.node_selector_terms.push(Default::default());
        }
        for term in &mut required.node_selector_terms {
            let rules = term.match_expressions.get_or_insert_default();
            if !rules.contains(&rule) {
                rules.push(rule.clone());
            }
        }
        if before.as_ref() == Some(&required) {
            return Ok(());
        }
        let patch = Patch::Merge(json!({"spec": {"template": {"spec": {"affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required},
        }}}}}));
        let sets = Api::<DaemonSet>::namespaced(self.client.clone(), namespace);
        let (name, params) = (set.name_any(), PatchParams::default());
        let patched = self.in_time(sets.patch(&name, &params, &patch)).await;
        (patched.map(drop))
            .map_err(|why| anyhow!("cannot keep the DaemonSet {name} off paused nodes: {why}"))
    }

    async fn label(&self, nodes: &[String]) -> Result<()> {
        let api = Api::<Node>::all(self.client.clone());
        let params = PatchParams::default();
        let patch = Patch::Merge(json!({"metadata": {"labels": {PAUSED: "true"}}}));
        let label = async |node: &String| {
            let patched = self.in_time(api.patch_metadata(node, &params, &patch));
            (patched.await.map(drop)).map_err(|why| anyhow!("cannot label the node {node}: {why}"))
        };
        let all = stream::iter(nodes).map(label);
        all.buffer_unordered(AT_ONCE).try_collect().await
    }
}

impl Cleaning<'_> {
    /// Returns whether there is nothing more to wait for.
    async fn advance(&mut self) -> Result<bool, Failure> {
        let pods = self.list().await?;
        let agents = pods.iter().filter(|pod| is_component(pod, AGENT));
        let with_agent: BTreeSet<_> = agents.filter_map(node_of).collect();
        let by_name: BTreeMap<_, _> = pods.iter().map(|pod| (pod.name_any(), pod)).collect();
        let mut due = Vec::new();
        for (node, progress) in &mut self.progress {
            if with_agent.contains(node) {
                // One that was on its way when the label came may have undone a clean-up.
                self.cleaners.remove(node);
                *progress = Progress::Waiting(NOT_STOPPED.to_owned());
            } else if let Some(pod) = self.cleaners.get(node).and_then(|it| by_name.get(it)) {
                *progress = progress_of(pod);
            } else if matches!(progress, Progress::Waiting(_)) {
                due.push(node.clone());
            }
        }
        let made = stream::iter(&due).map(|node| self.create(node, false));
        let made: Vec<_> = made.buffered(AT_ONCE).collect().await;
        for (node, made) in due.into_iter().zip(made) {
            let reason = match made {
                Ok(pod) => {
                    self.cleaners.insert(node.clone(), pod.name_any());
                    why_not_clean(None).unwrap_or_default()
                }
                Err(why) => format!("cannot make a pod there: {why}"),
            };
            self.progress.insert(node, Progress::Waiting(reason));
        }
        let mut all = self.progress.values();
        Ok(!all.any(|it| matches!(it, Progress::Waiting(_))))
    }

    async fn list(&self) -> Result<Vec<Pod>, Failure> {
        let query = ListParams::default().labels(ALL_OURS);
        Ok(self.agents.in_time(self.pods.list(&query)).await?.items)
    }

    async fn create(&self, node: &str, dry_run: bool) -> Result<Pod, Failure> {
        let mut pod = self.template.clone();
        pod.spec.get_or_insert_default().node_name = Some(node.to_owned());
        let params = PostParams {
            dry_run,
            ..PostParams::default()
        };
        self.agents.in_time(self.pods.create(&params, &pod)).await
    }

    /// Also those of a run that was interrupted. One that has not started must not, after a resume.
    async fn remove_cleaners(&self) -> Result<(), Failure> {
        let is_here = |pod: &Pod| node_of(pod).is_some_and(|it| self.progress.contains_key(it));
        let mut pods = self.list().await?;
        pods.retain(|pod| is_component(pod, CLEANUP) && is_here(pod));
        let remove = async |pod: Pod| {
            let (name, params) = (pod.name_any(), DeleteParams::default());
            match self.agents.in_time(self.pods.delete(&name, &params)).await {
                Err(failure) if failure.code != Some(404) => Err(failure),
                _ => Ok(()),
            }
        };
        let all = stream::iter(pods).map(remove);
        all.buffer_unordered(AT_ONCE).try_collect().await
    }
}

fn progress_of(cleaner: &Pod) -> Progress {
    let status = cleaner.status.clone().unwrap_or_default();
    match why_not_clean(status_of(cleaner)) {
        None => Progress::Clean,
        // The pod's own message is there if the kubelet refused it.
        Some(why) if status.phase.as_deref() == Some("Failed") => {
            Progress::Failed(status.message.unwrap_or(why))
        }
        Some(why) => Progress::Waiting(why),
    }
}

fn is_component(pod: &Pod, component: &str) -> bool {
    pod.labels()
        .get(COMPONENT)
        .is_some_and(|it| it == component)
}

fn spec_of(set: &DaemonSet) -> Option<&PodSpec> {
    set.spec.as_ref()?.template.spec.as_ref()
}

/// As much of the chart's as a clean-up needs.
fn charts_daemonset(namespace: &str) -> Result<DaemonSet> {
    let directories = [
        ("bpffs", "/sys/fs/bpf", "/host/bpf"),
        ("state", "/run/byway", "/run/byway"),
        ("data", "/var/lib/byway", "/var/lib/byway"),
        ("opt", "/opt", "/opt"),
    ];
    let volume = |(name, path, _)| json!({"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}});
    let set = json!({
        "metadata": {"namespace": namespace, "name": NAME.1},
        "spec": {"selector": {}, "template": {"spec": {
            "hostNetwork": true,
            "automountServiceAccountToken": false,
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "volumes": directories.map(volume),
            "containers": [{
                "name": AGENT,
                "args": ["agent"],
                "env": [
                    {"name": "BYWAY_PIN_DIR", "value": "/host/bpf/byway"},
                    {"name": "BYWAY_NRI_DIR", "value": "/opt/nri"},
                ],
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "securityContext": {"runAsUser": 0, "capabilities": {"drop": ["ALL"], "add": ["BPF", "NET_ADMIN", "PERFMON"]}},
                "volumeMounts": directories.map(|(name, _, path)| json!({"name": name, "mountPath": path})),
            }],
        }}},
    });
    Ok(serde_json::from_value(set)?)
}

/// `None` unless `set` is the agents'.
fn cleaner_like(set: &DaemonSet, image: Option<String>) -> Option<Pod> {
    let (template, spec) = (&set.spec.as_ref()?.template, spec_of(set)?);
    // Under the agent's name, by which the template's annotations may know it.
    let mut container = in_agents_place(spec, &[])?;
    container.image = image.or(container.image);
    let labels = [NAME, (COMPONENT, CLEANUP)];
    Some(Pod {
        metadata: ObjectMeta {
            generate_name: Some(format!("{}-{CLEANUP}-", set.name_any())),
            labels: Some(labels.map(|(key, it)| (key.into(), it.into())).into()),
            annotations: template.metadata.clone().and_then(|it| it.annotations),
            owner_references: set.owner_ref(&()).map(|it| vec![it]),
            ..ObjectMeta::default()
        },
        spec: Some(PodSpec {
            containers: vec![container],
            init_containers: None,
            restart_policy: Some("Never".to_owned()),
            node_selector: None,
            affinity: None,
            tolerations: Some(vec![Toleration {
                operator: Some("Exists".to_owned()),
                ..Toleration::default()
            }]),
            ..spec.clone()
        }),
        status: None,
    })
}
