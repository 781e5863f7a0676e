{{- define "byway.name" -}}
{{- ternary .Release.Name (printf "%s-byway" .Release.Name) (contains "byway" .Release.Name) | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- define "byway.selectorLabels" -}}
app.kubernetes.io/name: byway
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "byway.labels" -}}
{{- include "byway.selectorLabels" . }}
{{- with .Values.commonLabels }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "byway.image" -}}
{{- $tagged := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
image: {{ list $tagged .Values.image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{/* What the agent's pod and the uninstall job's pod share. */}}
{{- define "byway.placement" -}}
hostNetwork: true
enableServiceLinks: false
{{- with .Values.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* An upgrade with --reuse-values may bring no key. */}}
{{- define "byway.taintKey" -}}
{{- .Values.taint.key | default "byway/not-ready" -}}
{{- end -}}

{{/* For the containers that only talk to APIs. */}}
{{- define "byway.unprivileged" -}}
securityContext:
  runAsUser: 65534
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{/* The user's affinity, less the nodes that `kubectl byway cleanup` has paused. */}}
{{- define "byway.affinity" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) -}}
{{- $nodes := $affinity.nodeAffinity | default dict -}}
{{- $required := $nodes.requiredDuringSchedulingIgnoredDuringExecution | default dict -}}
{{- $terms := $required.nodeSelectorTerms | default (list dict) -}}
{{- range $term := $terms -}}
{{- $rules := append ($term.matchExpressions | default list) (dict "key" "byway/paused" "operator" "DoesNotExist") -}}
{{- $_ := set $term "matchExpressions" $rules -}}
{{- end -}}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{- toYaml (set $affinity "nodeAffinity" $nodes) -}}
{{- end -}}

{{/* The kernel charges the maps to the cgroup of the agent that makes them. */}}
{{- define "byway.resources" -}}
{{- $mebibytes := add 64 (div (add (mul (int .Values.maxFlows) 500) 1048575) 1048576) -}}
{{- $default := dict "requests" (dict "memory" (printf "%dMi" $mebibytes)) -}}
{{- mergeOverwrite $default (.Values.resources | default dict) | toYaml -}}
{{- end -}}

{{- define "byway.probe" -}}
httpGet:
  {{- if not (has .health.address (list "" "0.0.0.0" "::")) }}
  host: {{ .health.address | quote }}
  {{- end }}
  port: {{ int .health.port }}
  path: {{ .path }}
timeoutSeconds: 5
{{- end -}}

{{/* Binds `account`, or else the agent's, to a role of the same name. With no namespace, a ClusterRole. */}}
{{- define "byway.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if not .namespace }}Cluster{{ end }}RoleBinding
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels:
    {{- include "byway.labels" .root | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ if not .namespace }}Cluster{{ end }}Role
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ .account | default (include "byway.name" .root) }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end -}}

{{- define "byway.podSecurityFix" -}}
kubectl label --overwrite namespace {{ .Release.Namespace }} pod-security.kubernetes.io/enforce=privileged
{{- end -}}
