# docs/values.md is generated from this file. Each value has a comment, and a group of values has none.

# Exits and routes, as a map or as YAML text. They become one labelled ConfigMap, which is merged with
# any others in the release's namespace. Helm checks a map against byway's schema, and cannot check text.
config: {}

routeSets:
  # Install the definition of the RouteSet resource, and let agents write the Leases that its status needs.
  enabled: true

teams:
  # Also read labelled ConfigMaps and RouteSets in other namespaces.
  enabled: false

services:
  # Also create routes from annotated ExternalName Services.
  enabled: false
  # The exit for Services that have the Tailscale operator's annotations. If empty, those are ignored.
  tailnetExit: ""

door:
  # Offer each node's pods the explicit SOCKS5 and HTTP proxy, on port 1055 of a Service. It serves only
  # routes with `door: true`.
  enabled: false
  # The port on which each agent listens for it.
  port: 1055

tailscale:
  # Run tailscaled on each node, and define the exit `tailnet`. If you set neither Secret below, you log
  # each node in by hand.
  enabled: false
  # A Secret in the release's namespace, with a reusable auth key under `authkey`.
  authKeySecret: ""
  # A Secret with an OAuth client, from which a controller issues each node its own key. Use it instead
  # of `authKeySecret`.
  oauthSecret: ""
  # The nodes' tags in the tailnet, such as `[tag:k8s]`.
  tags: []
  # The URL of another coordination server, such as Headscale. If empty, Tailscale's own is used.
  loginServer: ""
  # A ConfigMap with the CA of that server, under `ca.crt`.
  caConfigMap: ""
  # The name or address of an exit node. Routes `via: tailnet` to public addresses leave by it, and no other
  # traffic does.
  exitNode: ""
  # Offer the tailnet's subnet routes to the node's own processes too, ahead of its other kernel routes.
  # byway's routes do not need this.
  acceptRoutes: false
  # Fields to add to the exit or to replace, such as `{probe: "100.64.0.7:22"}`. A value of `""` removes
  # a field.
  exit: {}
  # An existing namespace, with no other Secrets, for the nodes' identities. They then survive an
  # uninstall. If empty, the chart creates one.
  stateNamespace: ""
  # Send tailscaled's logs to Tailscale. A tailnet with network flow logs requires this.
  uploadLogs: false
  # Run tailscaled privileged, for container runtimes that otherwise deny access to `/dev/net/tun`.
  privileged: false
  image:
    # Tailscale's image. It needs a shell, `ip` and `iptables-nft`, which the official one has.
    repository: tailscale/tailscale
    # The version of Tailscale.
    tag: v1.102.5
    # The pull policy for Tailscale's image.
    pullPolicy: IfNotPresent
  # tailscaled's resource requests and limits.
  resources:
    requests:
      cpu: 25m
      memory: 64Mi
  # More flags for `tailscale up`. They cannot be used with `oauthSecret`.
  extraArgs: []
  # Environment variables for tailscaled, such as `HTTPS_PROXY`, or `PORT` for a fixed UDP port.
  extraEnv: []
  # The directory of the socket of a tailscaled that runs on the host, usually `/run/tailscale`. Agents
  # then report its login state, and could also change its settings. It works without `enabled`.
  hostSocketDir: ""
  keys:
    # The API that the key controller calls. If empty, Tailscale's own is used.
    apiUrl: ""
    # A ConfigMap with more CAs for the key controller to trust, under `ca.crt`.
    caConfigMap: ""
    # The nodes on which the key controller may run.
    nodeSelector: {}
    # More tolerations for the key controller. It always tolerates `taint.key` and the control plane's
    # taints.
    tolerations: []
    # The key controller's resources. If empty, it requests 10m of CPU and 32Mi of memory.
    resources: {}
    # More flags for `byway keys`.
    extraArgs: []

# The cluster's DNS domain.
clusterDomain: cluster.local

# The ranges for virtual IPs, with at most one CIDR for each IP family. If empty, the default of the
# agent's `--virtual-pool` applies.
virtualPools: []

# The Secrets in the release's namespace that exits may use. Agents can read only these and `tls.secret`.
secrets: []

image:
  # byway's image.
  repository: localhost/byway
  # The image's tag. If empty, the chart's `appVersion` is used.
  tag: ""
  # The image's digest, such as `sha256:...`. It takes precedence over the tag.
  digest: ""
  # The pull policy for byway's image.
  pullPolicy: IfNotPresent
# Secrets for pulling the images.
imagePullSecrets: []

# The size of each node's flow table. Each place takes about 500 bytes of kernel memory, even if unused.
# A change applies on a node after a reboot or `byway cleanup`.
maxFlows: 100000

# The agent's resource requests and limits. Unless you set a memory request, the chart requests 64 MiB
# plus 500 bytes for each of `maxFlows`.
resources:
  requests:
    cpu: 25m

# The nodes that run an agent. Nodes with the label `byway/paused` are always left out.
nodeSelector:
  kubernetes.io/os: linux
# The agents' affinity.
affinity: {}
# The agents' tolerations. The default tolerates every taint, and `taint.key` is always tolerated.
tolerations:
  - operator: Exists
# The agents' priority class.
priorityClassName: system-node-critical
# With a `system-` priority class, add the ResourceQuota that GKE requires for it. The quota sets no limit.
priorityClassQuota: true
# More labels for every object and pod that the chart creates.
commonLabels: {}
# More annotations for the agents' pods.
podAnnotations: {}
# More labels for the agents' pods.
podLabels: {}
# How many nodes a rollout updates at once.
maxUnavailable: 10%

rollout:
  # Start each node's new agent before its old one stops. The node then needs room for both.
  surge: true
  # How long an old agent may then go on serving the proxied connections that it cannot pass on.
  drainSeconds: 3600

nri:
  # Install a plugin for the container runtime in `/opt/nri`, which puts the routes in force before the first
  # pod starts after a reboot. Agents can then write to the node's `/opt`.
  enabled: true

health:
  # The node's address on which the probes and the metrics are served. If empty, all addresses are used.
  address: 127.0.0.1
  # The port for the probes and the metrics.
  port: 9942

page:
  # The port for the status page and the JSON API, which show which pods talk to which hosts.
  port: 9943
  # Listen on the node's addresses and not only on loopback, as the API server's pod proxy requires. Pods
  # and other machines are still refused.
  expose: false
  # With `expose`, addresses or CIDRs that may read the page, besides the node and the API server.
  readers: []
  # Host names under which the page may be opened, such as the API server's. `localhost` and addresses
  # always work.
  hosts: []

tls:
  # A `kubernetes.io/tls` Secret in the release's namespace, for serving the metrics and the page over TLS.
  secret: ""

metrics:
  podMonitor:
    # Create a PodMonitor for the Prometheus operator. This needs an empty `health.address`.
    enabled: false
    # The PodMonitor's labels.
    labels: {}
    # The scrape interval. If empty, Prometheus's default applies.
    interval: ""
    # Needed with `tls.secret`, in the form `{ca: {secret: {name: NAME, key: ca.crt}}, serverName: NAME}`.
    tlsConfig: {}
  rules:
    # Create a PrometheusRule with byway's alerts.
    enabled: false
    # The PrometheusRule's labels.
    labels: {}
  dashboard:
    # Create a ConfigMap with a dashboard, for Grafana's sidecar.
    enabled: false
    # That ConfigMap's labels. If empty, it gets `grafana_dashboard=1`.
    labels: {}

flowLog:
  # Write a JSON line to each agent's standard output for every flow that ends or is refused.
  enabled: false

# The format of the agent's log: `text` or `json`.
logFormat: text

taint:
  # The taint that keeps pods off a new node until its agent is ready. Cluster Autoscaler needs a key that
  # it knows to be temporary, such as `startup-taint.cluster-autoscaler.kubernetes.io/byway-not-ready`.
  key: byway/not-ready
  # Let a ready agent remove that taint from its node. This grants agents `patch` on Nodes.
  remove: true
  # Limit that permission to removing the taint, with a ValidatingAdmissionPolicy. This needs Kubernetes 1.30.
  admissionPolicy: true

# Mount `/sys/fs/bpf` from a privileged init container, on nodes that lack it. systemd mounts it by itself.
mountBpffs: false

# The node's directory for the container runtime's CNI results, which identify a new pod before the API
# server does. If empty, nothing is mounted.
cniDir: /var/lib/cni

# The agent's seccomp profile. If the runtime's default refuses `bpf()`, as older CRI-O's does, use
# `{type: Unconfined}`, or `{type: Localhost, localhostProfile: FILE}` with a profile that allows it.
seccompProfile:
  type: RuntimeDefault

# SELinux options for nodes that enforce it, such as `{type: spc_t}`.
seLinuxOptions: {}

# More volumes for the agents' pods.
extraVolumes: []
# More mounts for the agent's container.
extraVolumeMounts: []
# More flags for `byway agent`.
extraArgs: []
# Environment variables for the agent, the key controller and the uninstall job, such as `HTTPS_PROXY` and
# `NO_PROXY`.
extraEnv: []

uninstall:
  # Render the clean-up hook also with `helm template`. Set it only if your tool runs `pre-delete` hooks at a
  # deletion and at no other time, as Argo CD does from 3.3.
  renderHook: false
  # Also clean the Linux nodes that `nodeSelector` and `affinity` leave out, since they may once have had
  # an agent.
  allNodes: true
  # How long to wait for all nodes. Keep it below Helm's own `--timeout`, which is 5 minutes by default.
  timeoutSeconds: 240
  # The tolerations of the job that leads the clean-up. If it tolerated every taint, it could land on a node
  # that is down.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: CriticalAddonsOnly, operator: Exists}
