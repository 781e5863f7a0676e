# Exits and routes, as a map or as YAML text. It becomes one labelled ConfigMap, and merges with any
# others in the release's namespace.
config: {}

teams:
  # Also read labelled ConfigMaps in other namespaces.
  enabled: false

services:
  # Also take routes from annotated ExternalName Services. Needs Kubernetes 1.31.
  enabled: false
  # The exit for Services that have the Tailscale operator's annotations. Empty leaves them alone.
  tailnetExit: ""

# The domain of the cluster's own names.
clusterDomain: cluster.local

# Where `address: virtual` takes its addresses: at most one CIDR for each family. Empty: the agent's defaults.
virtualPools: []

# The only Secrets, in the release's namespace, that agents may read.
secrets: []

image:
  repository: localhost/byway
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The most flows at once on a node. Each takes about 500 bytes of kernel memory, used or not.
maxFlows: 100000

# Without requests.memory, the chart asks for 64 MiB and 500 bytes for each of maxFlows.
resources:
  requests:
    cpu: 25m

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
# The byway/not-ready taint is always tolerated.
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
podAnnotations: {}
podLabels: {}
# How many nodes a rollout takes at once.
maxUnavailable: 10%

# /healthz and /readyz, in the node's own network. An empty address listens on all of them.
health:
  address: 127.0.0.1
  port: 9942

taint:
  # Let a ready agent take the byway/not-ready taint off its node. Grants `patch` on nodes.
  remove: true
  # Confine that grant to that one change. Needs Kubernetes 1.30.
  admissionPolicy: true

# Mount /sys/fs/bpf on nodes that lack it, from a privileged init container.
mountBpffs: false

# The node's folder that holds the container runtime's CNI results. Empty mounts nothing.
cniDir: /var/lib/cni

# For nodes that enforce SELinux, such as {type: spc_t}.
seLinuxOptions: {}

# Added to `byway agent`.
extraArgs: []
# For the agent and the uninstall job, such as HTTPS_PROXY and NO_PROXY.
extraEnv: []

uninstall:
  # Also clean Linux nodes that nodeSelector and affinity leave out: they may have had an agent once.
  allNodes: true
  # Keep it below Helm's own --timeout, which is 5 minutes by default.
  timeoutSeconds: 240
  # For the job that leads the clean-up. If it tolerated every taint, it could land on a node that is down.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: CriticalAddonsOnly, operator: Exists}
