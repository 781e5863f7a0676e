# Written by `cargo xtask manifests` from deploy/helm/byway. Edit the chart instead.
---
# Source: byway/templates/uninstall.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: byway-uninstall
  namespace: "byway"
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
---
# Source: byway/templates/uninstall.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: byway-uninstall
  namespace: "byway"
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [byway], verbs: [get, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, delete]}
---
# Source: byway/templates/uninstall.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: byway-uninstall
  namespace: "byway"
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: byway-uninstall
subjects:
  - kind: ServiceAccount
    name: byway-uninstall
    namespace: "byway"
---
# Source: byway/templates/uninstall.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: byway-uninstall
  namespace: "byway"
  labels:
    app.kubernetes.io/name: byway
    app.kubernetes.io/instance: "byway"
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: "2"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: byway
        app.kubernetes.io/instance: "byway"
        app.kubernetes.io/component: uninstall
    spec:
      serviceAccountName: byway-uninstall
      restartPolicy: Never
      hostNetwork: true
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - {key: "byway/not-ready", operator: Exists}
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
        - key: CriticalAddonsOnly
          operator: Exists
      containers:
        - name: uninstall
          image: "localhost/byway:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - uninstall
            - --daemonset=byway
            - --timeout=240
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile: {type: RuntimeDefault}
