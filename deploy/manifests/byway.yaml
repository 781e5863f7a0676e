# Written by `cargo xtask manifests` from deploy/helm/byway. Edit the chart instead.
---
apiVersion: v1
kind: Namespace
metadata:
  name: byway
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Source: byway/templates/quota.yaml
apiVersion: v1
kind: ResourceQuota
metadata:
  name: byway
  namespace: "byway"
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
spec:
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: ["system-node-critical"]}

---
# Source: byway/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: byway
  namespace: "byway"
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
---
# Source: byway/templates/gateway-key.yaml
apiVersion: v1
kind: Secret
metadata:
  name: byway-gateway
  namespace: "byway"
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
type: Opaque

---
# Source: byway/templates/routeset-crd.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: routesets.egress.byway
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
  annotations:
    # Deleting it would delete every RouteSet.
    helm.sh/resource-policy: keep
spec:
  group: egress.byway
  scope: Namespaced
  names: {kind: RouteSet, listKind: RouteSetList, plural: routesets, singular: routeset}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Accepted, type: string, jsonPath: '.status.conditions[?(@.type=="Accepted")].status'}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          description: Exits and routes for byway.
          type: object
          required: [spec]
          properties:
            spec: {"properties":{"cluster":{"description":"Pod, Service and node ranges, which are never captured. All sources add to it. Not in a team's ConfigMap.","items":{"pattern":"^((25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])(\\.(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])){3}(/(3[0-2]|[12]?[0-9]))?|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?)$","type":"string"},"type":"array"},"exits":{"additionalProperties":{"oneOf":[{"required":["interface"]},{"required":["wireguard"]},{"required":["proxy"]},{"not":{"anyOf":[{"required":["interface"]},{"required":["wireguard"]},{"required":["proxy"]}]},"required":["gateway"]}],"properties":{"allow":{"description":"What those namespaces' routes may reach. It does not limit the administrator's routes.","items":{"pattern":"^((25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])(\\.(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])){3}(/(3[0-2]|[12]?[0-9]))?|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?)$","type":"string"},"type":"array"},"credentials":{"description":"For the proxy: a Secret with the keys username and password, or a file with user:password.","properties":{"secret":{"pattern":"^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$","type":"string"}},"required":["secret"],"type":"object"},"delegateDoor":{"description":"Whether those namespaces' routes may say `door: true`, which goes round NetworkPolicy.","type":"boolean"},"delegateTo":{"description":"The namespaces that may write their own routes through this exit. Needs `allow`.","items":{"pattern":"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$","type":"string"},"type":"array"},"exclusive":{"description":"Pods get into the device only by a route. Default: true with `wireguard`, else false.","type":"boolean"},"gateway":{"description":"The nodes from which the traffic leaves, by label. An `interface` or `wireguard` is then on those nodes alone. Needs `--kube`.","properties":{"matchExpressions":{"description":"Requirements that must all hold.","items":{"properties":{"key":{"description":"The label's key.","pattern":"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$","type":"string"},"operator":{"description":"How the label must relate to `values`.","enum":["In","NotIn","Exists","DoesNotExist"],"type":"string"},"values":{"description":"Only with `In` and `NotIn`.","items":{"pattern":"^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$","type":"string"},"type":"array"}},"required":["key","operator"],"type":"object"},"type":"array"},"matchLabels":{"additionalProperties":{"pattern":"^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$","type":"string"},"description":"Labels that must all have these values.","type":"object"}},"x-kubernetes-preserve-unknown-fields":true},"interface":{"description":"An existing device, as `ip link` names it: tun, WireGuard or Ethernet-like.","pattern":"^[^\\s/:*,]{1,15}$","type":"string"},"probe":{"description":"What shows that the exit works: an address and port to connect to, or a bare address to ping. For a proxy, a name or an address, with a port.","pattern":"^[^\\s/*,@]+$","type":"string"},"proxy":{"description":"An HTTP, HTTPS or SOCKS5 proxy's URL, with no password in it. Default ports: 80, 443 and 1080.","pattern":"^(https?|socks5h?)://([^\\s/:@?#*,]+|\\[[0-9A-Fa-f:.]+\\])(:[1-9][0-9]{0,4})?/?$","type":"string"},"resolver":{"description":"A DNS server's address, with an optional :port. The names of this exit's routes are resolved there, through the exit.","pattern":"^([0-9.]+(:[0-9]+)?|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*|\\[[0-9A-Fa-f:.]+\\](:[0-9]+)?)$","type":"string"},"source":{"description":"The addresses that servers see. On gateways, one that no node holds moves between them. Default: the device's own.","items":{"pattern":"^[0-9a-fA-F:.]+$","type":"string"},"minItems":1,"type":"array"},"tls":{"description":"For an https proxy: ca.crt, and tls.crt with tls.key for a client certificate.","properties":{"secret":{"pattern":"^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$","type":"string"}},"required":["secret"],"type":"object"},"wireguard":{"description":"wg-quick files, from which byway makes the device.","properties":{"secret":{"pattern":"^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$","type":"string"}},"required":["secret"],"type":"object"}},"type":"object"},"description":"The ways out, by name. Not in a team's ConfigMap.","type":"object"},"routes":{"description":"What goes through which exit. Their order does not matter.","items":{"properties":{"address":{"description":"What pods are told for the route's names: their true addresses, or virtual IPs. `virtual` needs a name in `match`, and an exit in `via`. Always `virtual` with a proxy in `via`.","enum":["real","virtual"],"type":"string"},"door":{"description":"Whether the explicit proxy of `--proxy-listen` serves the route too.","type":"boolean"},"except":{"description":"What to take out of `match`. It falls to the next route.","items":{"anyOf":[{"pattern":"^((25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])(\\.(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])){3}(/(3[0-2]|[12]?[0-9]))?|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?)$"},{"not":{"pattern":"(^|\\.)[0-9]+\\.?$"},"pattern":"^(\\*\\.)?[^\\s.*/:,;@]+(\\.[^\\s.*/:,;@]+)*\\.?$"},{"enum":["*"]}],"type":"string"},"type":"array"},"from":{"description":"Whose connections the route takes. All its parts must hold, and `host` adds to them. Default: every pod.","properties":{"cidrs":{"description":"The pods, by source address.","items":{"pattern":"^((25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])(\\.(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])){3}(/(3[0-2]|[12]?[0-9]))?|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?)$","type":"string"},"minItems":1,"type":"array"},"host":{"description":"`true` adds the node's own processes and hostNetwork pods; `only` takes them alone. Not in a team's route.","enum":[true,false,"only"],"x-kubernetes-preserve-unknown-fields":true},"labels":{"description":"The pods, by label. Needs `--kube`.","properties":{"matchExpressions":{"description":"Requirements that must all hold.","items":{"properties":{"key":{"description":"The label's key.","pattern":"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$","type":"string"},"operator":{"description":"How the label must relate to `values`.","enum":["In","NotIn","Exists","DoesNotExist"],"type":"string"},"values":{"description":"Only with `In` and `NotIn`.","items":{"pattern":"^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$","type":"string"},"type":"array"}},"required":["key","operator"],"type":"object"},"type":"array"},"matchLabels":{"additionalProperties":{"pattern":"^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$","type":"string"},"description":"Labels that must all have these values.","type":"object"}},"x-kubernetes-preserve-unknown-fields":true},"namespaceSelector":{"description":"The pods' namespaces, by label. Needs `--kube`. Not in a team's route.","properties":{"matchExpressions":{"description":"Requirements that must all hold.","items":{"properties":{"key":{"description":"The label's key.","pattern":"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$","type":"string"},"operator":{"description":"How the label must relate to `values`.","enum":["In","NotIn","Exists","DoesNotExist"],"type":"string"},"values":{"description":"Only with `In` and `NotIn`.","items":{"pattern":"^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$","type":"string"},"type":"array"}},"required":["key","operator"],"type":"object"},"type":"array"},"matchLabels":{"additionalProperties":{"pattern":"^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$","type":"string"},"description":"Labels that must all have these values.","type":"object"}},"x-kubernetes-preserve-unknown-fields":true},"namespaces":{"description":"The pods' namespaces. Needs `--kube`. A team's route always has its own.","items":{"pattern":"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$","type":"string"},"minItems":1,"type":"array"},"serviceAccounts":{"description":"The pods' service accounts, as NAMESPACE/NAME, or in a team's route as NAME. Needs `--kube`.","items":{"pattern":"^([-a-z0-9]+/)?[-a-z0-9.]+$","type":"string"},"minItems":1,"type":"array"}},"type":"object"},"match":{"description":"Names, wildcards, addresses and CIDRs.","items":{"anyOf":[{"pattern":"^((25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])(\\.(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])){3}(/(3[0-2]|[12]?[0-9]))?|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?)$"},{"not":{"pattern":"(^|\\.)[0-9]+\\.?$"},"pattern":"^(\\*\\.)?[^\\s.*/:,;@]+(\\.[^\\s.*/:,;@]+)*\\.?$"},{"enum":["*"]}],"type":"string"},"minItems":1,"type":"array"},"mode":{"description":"`observe` counts the new connections that the route would have won, and changes nothing.","enum":["enforce","observe"],"type":"string"},"name":{"description":"Unique within its file or ConfigMap. Default: the first match.","maxLength":253,"minLength":1,"type":"string"},"nodes":{"description":"The nodes on which the route applies, by label. Needs `--kube`. Default: every node.","properties":{"matchExpressions":{"description":"Requirements that must all hold.","items":{"properties":{"key":{"description":"The label's key.","pattern":"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$","type":"string"},"operator":{"description":"How the label must relate to `values`.","enum":["In","NotIn","Exists","DoesNotExist"],"type":"string"},"values":{"description":"Only with `In` and `NotIn`.","items":{"pattern":"^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$","type":"string"},"type":"array"}},"required":["key","operator"],"type":"object"},"type":"array"},"matchLabels":{"additionalProperties":{"pattern":"^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$","type":"string"},"description":"Labels that must all have these values.","type":"object"}},"x-kubernetes-preserve-unknown-fields":true},"onFailure":{"description":"What happens with no healthy exit.","enum":["reject","direct"],"type":"string"},"ports":{"description":"Such as 22, 443/tcp or 8000-8100/udp. Default: all TCP and UDP, and ping.","items":{"maximum":65535,"minimum":1,"pattern":"^([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])(-([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?(/(tcp|udp|TCP|UDP))?$","x-kubernetes-int-or-string":true},"minItems":1,"type":"array"},"to":{"description":"An address or name to connect to instead, with an optional :port. Not with `via: direct`.","pattern":"^[^\\s/*,@]+$","type":"string"},"via":{"description":"Up to four exits, of which the first healthy one is used; or `direct`, to carve a hole in a wider route.","items":{"pattern":"^[^\\s/:,;*@]{1,63}$","type":"string"},"maxItems":4,"minItems":1,"type":"array"}},"required":["match","via"],"type":"object"},"type":"array"}},"type":"object"}
            status:
              type: object
              # Without it, Flux would take a RouteSet with no status for ready.
              default: {observedGeneration: -1}
              properties:
                observedGeneration: {type: integer, format: int64}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}

---
# Source: byway/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: byway
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
rules:
  - {apiGroups: [""], resources: [namespaces, nodes, pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: ["byway"], verbs: [get]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
  - {apiGroups: [crd.projectcalico.org, projectcalico.org], resources: [ippools], verbs: [list]}
  - {apiGroups: [cilium.io], resources: [ciliumnodes], verbs: [list, watch]}
  - {apiGroups: [cilium.io], resources: [ciliumpodippools], verbs: [list]}
  - {apiGroups: [config.openshift.io], resources: [networks], resourceNames: [cluster], verbs: [get]}
  # OpenShift's cluster DNS. A Role would need its namespace, which other clusters lack.
  - {apiGroups: [""], resources: [services], resourceNames: [dns-default], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
# Source: byway/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: byway
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: byway
subjects:
  - kind: ServiceAccount
    name: byway
    namespace: "byway"
---
# Source: byway/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: byway
  namespace: "byway"
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [egress.byway], resources: [routesets], verbs: [list, watch]}
  - {apiGroups: [egress.byway], resources: [routesets/status], verbs: [patch]}
  # The key of gateway exits, which the first gateway fills in.
  - {apiGroups: [""], resources: [secrets], resourceNames: [byway-gateway], verbs: [get, list, watch, update]}
  # To tell a removal from a restart.
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [byway], verbs: [get]}
  # In a large cluster, one agent publishes the nodes' addresses in these.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [byway-nodes, byway-nodes-0, byway-nodes-1, byway-nodes-2, byway-nodes-3, byway-nodes-4, byway-nodes-5, byway-nodes-6, byway-nodes-7, byway-nodes-8, byway-nodes-9, byway-nodes-10, byway-nodes-11, byway-nodes-12, byway-nodes-13, byway-nodes-14, byway-nodes-15, byway-nodes-16, byway-nodes-17, byway-nodes-18, byway-nodes-19, byway-nodes-20, byway-nodes-21, byway-nodes-22, byway-nodes-23, byway-nodes-24, byway-nodes-25, byway-nodes-26, byway-nodes-27, byway-nodes-28, byway-nodes-29, byway-nodes-30, byway-nodes-31]
    verbs: [create, update]
  # Each agent's Lease tells which RouteSets it has in force. RBAC cannot name one for each node.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update, patch, delete]}
---
# Source: byway/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: byway-ranges
  namespace: kube-system
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
rules:
  - {apiGroups: [""], resources: [services], resourceNames: [kube-dns, kube-dns-upstream, rke2-coredns-rke2-coredns, coredns], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kube-proxy, kubeadm-config, cilium-config], verbs: [get]}
  # Beside Cilium, pods may dial the pods of cluster DNS in the Service's place.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
# Source: byway/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: byway-apiserver
  namespace: default
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
---
# Source: byway/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: byway
  namespace: "byway"
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: byway
subjects:
  - kind: ServiceAccount
    name: byway
    namespace: "byway"
---
# Source: byway/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: byway-ranges
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: byway-ranges
subjects:
  - kind: ServiceAccount
    name: byway
    namespace: "byway"
---
# Source: byway/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: byway-apiserver
  namespace: "default"
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: byway-apiserver
subjects:
  - kind: ServiceAccount
    name: byway
    namespace: "byway"

---
# Source: byway/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: byway
  namespace: "byway"
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: byway
      app.kubernetes.io/instance: "byway"
      app.kubernetes.io/component: agent
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: byway
        app.kubernetes.io/instance: "byway"
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: byway
      terminationGracePeriodSeconds: 3660
      hostNetwork: true
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: byway/paused
                operator: DoesNotExist
      tolerations:
        - {key: "byway/not-ready", operator: Exists}
        - operator: Exists
      containers:
        - name: agent
          image: "localhost/byway:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - agent
            - --kube
            - --daemonset=byway
            - --handover-drain=3600
            - --max-flows=100000
            - "--health-listen=127.0.0.1:9942"
            - --cluster-domain=cluster.local
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: BYWAY_GENERATION
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['pod-template-generation']"}
            - {name: BYWAY_NRI_DIR, value: /host/opt/nri}
            # Not at /sys/fs/bpf, where the runtimes' default AppArmor profiles forbid writing.
            - {name: BYWAY_PIN_DIR, value: /host/bpf/byway}
          resources:
            requests:
              cpu: 25m
              memory: 112Mi
          securityContext:
            # Kubernetes hands added capabilities only to root.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # NET_RAW is for a `probe` by ping.
              add: [BPF, NET_ADMIN, NET_RAW, PERFMON]
            seccompProfile:
              type: RuntimeDefault
          livenessProbe:
            httpGet:
              host: "127.0.0.1"
              port: 9942
              path: /healthz
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 6
            terminationGracePeriodSeconds: 10
          readinessProbe:
            httpGet:
              host: "127.0.0.1"
              port: 9942
              path: /readyz
            timeoutSeconds: 5
            periodSeconds: 2
            # The old agent answers until the new one has the port. By then the new one has taken over, or has ended.
            initialDelaySeconds: 5
          volumeMounts:
            - {name: bpffs, mountPath: /host/bpf}
            - {name: state, mountPath: /run/byway}
            - {name: data, mountPath: /var/lib/byway}
            - {name: opt, mountPath: /host/opt}
            - {name: nri, mountPath: /run/nri, readOnly: true}
            - {name: cni, mountPath: /var/lib/cni, readOnly: true}
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: state
          hostPath: {path: /run/byway, type: DirectoryOrCreate}
        - name: data
          hostPath: {path: /var/lib/byway, type: DirectoryOrCreate}
        # Not /opt/nri, which the kubelet could not make where /opt is read-only.
        - name: opt
          hostPath: {path: /opt, type: DirectoryOrCreate}
        - name: nri
          hostPath: {path: /run/nri, type: DirectoryOrCreate}
        - name: cni
          hostPath: {path: "/var/lib/cni", type: DirectoryOrCreate}

---
# Source: byway/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: byway
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:byway:byway'
  variables:
    # As maps, so that fields which Kubernetes adds later are compared too.
    - {name: after, expression: dyn(object)}
    - {name: before, expression: dyn(oldObject)}
  validations:
    - message: a byway agent may change only its own node
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
        == [object.metadata.name]
    - message: a byway agent may only remove the byway/not-ready taint
      expression: >-
        variables.after.spec.?taints.orValue([])
        == variables.before.spec.?taints.orValue([]).filter(taint, taint.key != 'byway/not-ready')
    - message: a byway agent may change nothing of a node but that taint
      expression: >-
        ['metadata', 'spec'].all(part, [variables.before, variables.after].all(node,
        node[part].all(field, field in ['managedFields', 'taints']
        || variables.before[part][?field] == variables.after[part][?field])))
---
# Source: byway/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: byway
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
spec:
  policyName: byway
  validationActions: [Deny]
