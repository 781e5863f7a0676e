{{- $name := include "byway.name" . -}}
{{- define "byway.routeRules" -}}
- {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [egress.byway], resources: [routesets], verbs: [list, watch]}
- {apiGroups: [egress.byway], resources: [routesets/status], verbs: [patch]}
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [namespaces, nodes, pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [{{ quote .Release.Namespace }}], verbs: [get]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
  - {apiGroups: [crd.projectcalico.org, projectcalico.org], resources: [ippools], verbs: [list]}
  - {apiGroups: [cilium.io], resources: [ciliumnodes], verbs: [list, watch]}
  - {apiGroups: [cilium.io], resources: [ciliumpodippools], verbs: [list]}
  - {apiGroups: [config.openshift.io], resources: [networks], resourceNames: [cluster], verbs: [get]}
  # OpenShift's cluster DNS. A Role would need its namespace, which other clusters lack.
  - {apiGroups: [""], resources: [services], resourceNames: [dns-default], verbs: [get]}
  {{- if .Values.taint.remove }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  {{- end }}
  {{- if .Values.services.enabled }}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  {{- end }}
  {{- if .Values.teams.enabled }}
  {{- include "byway.routeRules" . | nindent 2 }}
  {{- else if .Values.services.enabled }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
---
{{ include "byway.binding" (dict "root" . "name" $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
rules:
  {{- include "byway.routeRules" . | nindent 2 }}
  # The key of gateway exits, which the first gateway fills in.
  - {apiGroups: [""], resources: [secrets], resourceNames: [byway-gateway], verbs: [get, list, watch, update]}
  # To tell a removal from a restart.
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $name }}], verbs: [get]}
  # In a large cluster, one agent publishes the nodes' addresses in these.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [byway-nodes{{ range until 32 }}, byway-nodes-{{ . }}{{ end }}]
    verbs: [create, update]
  {{- if dig "enabled" true (.Values.routeSets | default dict) }}
  # Each agent's Lease tells which RouteSets it has in force. RBAC cannot name one for each node.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update, patch, delete]}
  {{- end }}
  {{- with (.Values.tls | default dict).secret }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [get, list, watch]}
  {{- end }}
  {{- with .Values.secrets }}
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson . }}, verbs: [get, list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
  {{- end }}
---
{{ include "byway.binding" (dict "root" . "name" $name "namespace" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-ranges
  namespace: kube-system
  labels:
    {{- include "byway.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [services], resourceNames: [kube-dns, kube-dns-upstream, rke2-coredns-rke2-coredns, coredns], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kube-proxy, kubeadm-config, cilium-config], verbs: [get]}
  # Beside Cilium, pods may dial the pods of cluster DNS in the Service's place.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
{{ include "byway.binding" (dict "root" . "name" (print $name "-ranges") "namespace" "kube-system") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-apiserver
  namespace: default
  labels:
    {{- include "byway.labels" . | nindent 4 }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
---
{{ include "byway.binding" (dict "root" . "name" (print $name "-apiserver") "namespace" "default") }}
