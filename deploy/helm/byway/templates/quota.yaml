{{- /*
GKE admits a pod with a system priority class only in a namespace where a ResourceQuota covers that class.
This one has no `hard`, so it limits and counts nothing, there or on any other cluster.
An upgrade with --reuse-values may bring no priorityClassQuota.
*/ -}}
{{- $class := .Values.priorityClassName | default "" -}}
{{- if and (hasPrefix "system-" $class) (ne (toString .Values.priorityClassQuota) "false") -}}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "byway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
spec:
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote $class }}]}
{{- end }}
