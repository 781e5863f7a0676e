{{- if (.Values.door | default dict).enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "byway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
spec:
  # An agent serves only the pods of its own node.
  internalTrafficPolicy: Local
  ipFamilyPolicy: PreferDualStack
  # In a rollout two pods have one address, and kube-proxy may go by the one that is not ready.
  publishNotReadyAddresses: true
  selector:
    {{- include "byway.selectorLabels" . | nindent 4 }}
    app.kubernetes.io/component: agent
  ports:
    - name: door
      port: 1055
      targetPort: {{ int (.Values.door.port | default 1055) }}
{{- end }}
