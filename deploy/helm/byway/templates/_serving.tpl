{{/* The agent's flags for its page, TLS and log. `helm upgrade --reuse-values` may bring none of these values. */}}
{{- define "byway.servingArgs" -}}
{{- $page := .Values.page | default dict -}}
{{- $port := int ($page.port | default 9943) -}}
{{- if and $page.readers (not $page.expose) -}}
{{- fail "page.readers cannot reach a page that is on loopback. Set page.expose, or remove them" -}}
{{- end -}}
{{- if or $page.expose (ne $port 9943) }}
- --listen={{ if not $page.expose }}127.0.0.1{{ end }}:{{ $port }}
{{- end }}
{{- range $page.readers }}
- {{ print "--allow-reader=" . | quote }}
{{- end }}
{{- range $page.hosts }}
- {{ print "--allow-host=" . | quote }}
{{- end }}
{{- with (.Values.tls | default dict).secret }}
- {{ print "--tls-secret=" . | quote }}
{{- end }}
{{- if eq (.Values.logFormat | default "text") "json" }}
- --log-format=json
{{- end }}
{{- end -}}
