{{/* .Values.tailscale as JSON. The defaults are repeated here because `helm upgrade --reuse-values` ignores values.yaml. */}}
{{- define "byway.tailscale.values" -}}
{{- $defaults := dict
  "image" (dict "repository" "tailscale/tailscale" "tag" "v1.102.5" "pullPolicy" "IfNotPresent")
  "resources" (dict "requests" (dict "cpu" "25m" "memory" "64Mi"))
  "tags" list
  "exit" dict -}}
{{- mergeOverwrite $defaults (deepCopy (.Values.tailscale | default dict)) | toJson -}}
{{- end -}}

{{- define "byway.tailscale.name" -}}
{{ include "byway.name" . }}-tailscale
{{- end -}}

{{/* Holds a state Secret for each node, named as the node, and no other Secret. */}}
{{- define "byway.tailscale.stateNamespace" -}}
{{- (.Values.tailscale | default dict).stateNamespace | default (include "byway.tailscale.name" .) -}}
{{- end -}}

{{/* In the release's namespace. The key controller writes each node's key into it, under the node's name. */}}
{{- define "byway.tailscale.keysSecret" -}}
{{ include "byway.tailscale.name" . }}-keys
{{- end -}}

{{/* The exit `tailnet`, as JSON. A field that the user sets to "" is left out. */}}
{{- define "byway.tailscale.exit" -}}
{{- $ts := include "byway.tailscale.values" . | fromJson -}}
{{- $exit := dict "interface" "tailscale0" "resolver" "100.100.100.100" "exclusive" true -}}
{{- $written := dict -}}
{{- if kindIs "map" .Values.config -}}
{{- $written = dig "exits" "tailnet" dict .Values.config | default dict -}}
{{- end -}}
{{- range $fields := list $ts.exit $written -}}
{{- range $field, $value := $fields -}}
{{- $_ := set $exit $field $value -}}
{{- if eq (toString $value) "" -}}
{{- $_ := unset $exit $field -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toJson $exit -}}
{{- end -}}
