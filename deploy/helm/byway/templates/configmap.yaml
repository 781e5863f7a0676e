{{- $config := .Values.config | default dict -}}
{{- $files := dict -}}
{{- if (.Values.tailscale | default dict).enabled -}}
{{- $tailnet := dict "tailnet" (include "byway.tailscale.exit" . | fromJson) -}}
{{- if kindIs "string" $config -}}
{{- $_ := set $files "tailnet.yaml" (printf "%s\n" (toYaml (dict "exits" $tailnet))) -}}
{{- else -}}
{{- $config = deepCopy $config -}}
{{- $_ := set $config "exits" (set ($config.exits | default dict) "tailnet" $tailnet.tailnet) -}}
{{- end -}}
{{- end -}}
{{- with $config -}}
{{- $_ := set $files "routes.yaml" (ternary . (printf "%s\n" (toYaml .)) (kindIs "string" .)) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "byway.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" $ | nindent 4 }}
    byway/routes: "true"
data:
  {{- toYaml $files | nindent 2 }}
{{- end }}
