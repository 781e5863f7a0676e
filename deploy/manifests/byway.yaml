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
# Source: byway/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: byway
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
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
