{{- /* `helm upgrade --reuse-values` may bring no `metrics` at all. */ -}}
{{- $metrics := .Values.metrics | default dict -}}
{{- $monitor := $metrics.podMonitor | default dict -}}
{{- $rules := $metrics.rules | default dict -}}
{{- $dashboard := $metrics.dashboard | default dict -}}
{{- define "byway.monitoring.metadata" -}}
name: {{ include "byway.name" .root }}{{ .suffix }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "byway.labels" .root | nindent 2 }}
  {{- with .labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}
{{- if $monitor.enabled }}
{{- if not (has .Values.health.address (list "" "0.0.0.0" "::")) }}
{{- fail "metrics.podMonitor.enabled needs the metrics on the node's address, where pods and neighbours can read them too. To allow that, set health.address to \"\"" }}
{{- end }}
{{- $hasTls := (.Values.tls | default dict).secret }}
{{- if and $hasTls (not $monitor.tlsConfig) }}
{{- fail "with tls.secret, Prometheus must know whom to trust. Set metrics.podMonitor.tlsConfig, with `ca` and the certificate's name as `serverName`" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "byway.monitoring.metadata" (dict "root" . "suffix" "" "labels" $monitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "byway.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: agent
  podMetricsEndpoints:
    # A declared port would be a host port, which keeps a new agent's pod off the node during a rollout.
    - path: /metrics
      {{- with $monitor.interval }}
      interval: {{ quote . }}
      {{- end }}
      {{- if $hasTls }}
      scheme: https
      tlsConfig:
        {{- toYaml $monitor.tlsConfig | nindent 8 }}
      {{- end }}
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: agent}
        - {action: replace, targetLabel: __address__, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", replacement: "$1:{{ int .Values.health.port }}"}
        - {action: replace, targetLabel: __address__, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", replacement: "[$1]:{{ int .Values.health.port }}"}
        - {action: replace, targetLabel: job, replacement: byway}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- if $rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "byway.monitoring.metadata" (dict "root" . "suffix" "" "labels" $rules.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if $dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "byway.monitoring.metadata" (dict "root" . "suffix" "-dashboard" "labels" ($dashboard.labels | default (dict "grafana_dashboard" "1"))) | nindent 2 }}
data:
  byway.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
