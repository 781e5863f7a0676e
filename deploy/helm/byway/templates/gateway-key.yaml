apiVersion: v1
kind: Secret
metadata:
  name: byway-gateway
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
type: Opaque
