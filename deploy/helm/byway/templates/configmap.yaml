{{- with .Values.config -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "byway.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" $ | nindent 4 }}
    byway/routes: "true"
data:
  {{- dict "routes.yaml" (ternary . (printf "%s\n" (toYaml .)) (kindIs "string" .)) | toYaml | nindent 2 }}
{{- end }}
