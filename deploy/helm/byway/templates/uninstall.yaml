{{- /* The account is part of the hook too, so the right to patch the DaemonSet exists only during an uninstall. */ -}}
{{- $agents := include "byway.name" . -}}
{{- $name := print $agents "-uninstall" -}}
{{- define "byway.hookMetadata" -}}
name: {{ include "byway.name" .root }}-uninstall
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "byway.labels" .root | nindent 2 }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-weight: {{ quote .weight }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
{{- /* `helm template` sees no cluster, and whatever applies its output would run the job at once. */ -}}
{{- if or .Values.uninstall.renderHook (lookup "v1" "Namespace" "" "kube-system") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "byway.hookMetadata" (dict "root" . "weight" 0) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "byway.hookMetadata" (dict "root" . "weight" 0) | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $agents }}], verbs: [get, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "byway.hookMetadata" (dict "root" . "weight" 1) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "byway.hookMetadata" (dict "root" . "weight" 2) | nindent 2 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- include "byway.labels" . | nindent 8 }}
        app.kubernetes.io/component: uninstall
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      {{- include "byway.placement" . | nindent 6 }}
      {{- with pick (.Values.nodeSelector | default dict) "kubernetes.io/os" "kubernetes.io/arch" }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations:
        - {key: {{ include "byway.taintKey" . | quote }}, operator: Exists}
        {{- with .Values.uninstall.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: uninstall
          {{- include "byway.image" . | nindent 10 }}
          args:
            - uninstall
            - --daemonset={{ $agents }}
            - --timeout={{ int .Values.uninstall.timeoutSeconds }}
            {{- if not .Values.uninstall.allNodes }}
            - --selected-nodes
            {{- end }}
          {{- with .Values.extraEnv }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          {{- include "byway.unprivileged" . | nindent 10 }}
{{- end }}
