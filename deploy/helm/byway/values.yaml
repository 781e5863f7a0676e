# Exits and routes, as a map or as YAML text. It becomes one labelled ConfigMap, and merges with any
# others in the release's namespace.
config: {}

teams:
  # Also read labelled ConfigMaps in other namespaces.
  enabled: false

services:
  # Also take routes from annotated ExternalName Services.
  enabled: false
  # The exit for Services that have the Tailscale operator's annotations. Empty leaves them alone.
  tailnetExit: ""

door:
  # Serve SOCKS5 and HTTP proxy to each node's own pods, on port 1055 of a Service, for routes with `door: true`.
  enabled: false
  # The port that agents take on their nodes.
  port: 1055

tailscale:
  # Run tailscaled on each node, and add the exit `tailnet`. With neither Secret, you log each node in by hand.
  enabled: false
  # A Secret in the release's namespace, with a reusable auth key under `authkey`.
  authKeySecret: ""
  # Or a Secret with an OAuth client, from which a controller issues each node its own key.
  oauthSecret: ""
  # The nodes' tags in the tailnet, such as [tag:k8s].
  tags: []
  # Another coordination server than Tailscale's, such as Headscale: https://headscale.example.com
  loginServer: ""
  # Accept the tailnet's subnet routes. They enter the node's own routing, ahead of its other routes.
  acceptRoutes: false
  # Fields to add to the exit, or to replace: {probe: "100.64.0.7:22"}. A value of "" removes one.
  exit: {}
  # An existing namespace, with no other Secrets, for the nodes' identities. They then outlast an uninstall.
  # Empty: the chart makes one.
  stateNamespace: ""
  # Send tailscaled's logs to Tailscale. A tailnet with network flow logs requires it.
  uploadLogs: false
  # For container runtimes that keep /dev/net/tun from other containers.
  privileged: false
  image:
    repository: tailscale/tailscale
    tag: v1.102.5
    pullPolicy: IfNotPresent
  resources:
    requests:
      cpu: 25m
      memory: 64Mi
  # For tailscaled, such as HTTPS_PROXY, or PORT for a fixed UDP port.
  extraEnv: []
  # For a tailscaled that runs on the nodes themselves, also without `enabled`: the folder of its socket,
  # usually /run/tailscale. Agents then report its login state, and could also reconfigure it.
  hostSocketDir: ""
  # The controller that oauthSecret brings. It also takes the top-level extraEnv, for HTTPS_PROXY.
  keys:
    # Empty: Tailscale's own API.
    apiUrl: ""
    # A ConfigMap with more authorities to trust, under `ca.crt`.
    caConfigMap: ""
    nodeSelector: {}
    # Beside taint.key and the control plane's taints.
    tolerations: []
    # Empty: requests 10m and 32Mi.
    resources: {}
    # Added to `byway keys`.
    extraArgs: []

# The domain of the cluster's own names.
clusterDomain: cluster.local

# Where `address: virtual` takes its addresses: at most one CIDR for each family. Empty: the agent's defaults.
virtualPools: []

# The only Secrets, in the release's namespace, that agents may read, beside tls.secret.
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
# The taint of taint.key is always tolerated.
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
# With a system class, add the ResourceQuota that GKE requires for it. It limits nothing.
priorityClassQuota: true
podAnnotations: {}
podLabels: {}
# How many nodes a rollout takes at once.
maxUnavailable: 10%

# /healthz, /readyz and /metrics, in the node's own network. An empty address listens on all of them.
health:
  address: 127.0.0.1
  port: 9942

# The status page and the JSON views, which show who talks to whom.
page:
  port: 9943
  # Listen on the node's addresses, as the API server's pod proxy needs. Pods and neighbours are still refused.
  expose: false
  # With expose: addresses or CIDRs that may read them, beside the node and the API server.
  readers: []
  # Names by which the page is opened, such as the API server's, beside localhost and addresses.
  hosts: []

tls:
  # A kubernetes.io/tls Secret in the release's namespace, for the metrics and the page.
  secret: ""

metrics:
  # For the Prometheus operator. Needs health.address "".
  podMonitor:
    enabled: false
    labels: {}
    # Empty: Prometheus's own.
    interval: ""
    # With tls.secret: {ca: {secret: {name: NAME, key: ca.crt}}, serverName: NAME}
    tlsConfig: {}
  # Alerts, as a PrometheusRule.
  rules:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    # Empty: grafana_dashboard=1.
    labels: {}

# The agent's log: text or json.
logFormat: text

taint:
  # The taint that keeps pods off a new node. Cluster Autoscaler needs a key that it knows to be
  # temporary, such as startup-taint.cluster-autoscaler.kubernetes.io/byway-not-ready.
  key: byway/not-ready
  # Let a ready agent take that taint off its node. Grants `patch` on nodes.
  remove: true
  # Confine that grant to that one change. Needs Kubernetes 1.30.
  admissionPolicy: true

# Mount /sys/fs/bpf on nodes that lack it, from a privileged init container.
mountBpffs: false

# The node's folder that holds the container runtime's CNI results. Empty mounts nothing.
cniDir: /var/lib/cni

# The agent's. Where the runtime's default refuses bpf(), as older CRI-O's does: {type: Unconfined}, or
# {type: Localhost, localhostProfile: FILE}.
seccompProfile:
  type: RuntimeDefault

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
