{{- $ts := include "byway.tailscale.values" . | fromJson -}}
{{- if and $ts.enabled $ts.oauthSecret -}}
{{- $name := print (include "byway.name" .) "-keys" -}}
{{- $keys := $ts.keys | default dict -}}
{{- $keysSecret := include "byway.tailscale.keysSecret" . -}}
{{- $stateNamespace := include "byway.tailscale.stateNamespace" . -}}
{{- if not $ts.tags -}}
{{- fail "an OAuth client can only issue tagged keys. Set tailscale.tags to its tags, such as [tag:k8s]" -}}
{{- end -}}
{{- if and $ts.loginServer (not $keys.apiUrl) -}}
{{- fail "tailscale.oauthSecret gets keys from Tailscale, which tailscale.loginServer would not accept. Use tailscale.authKeySecret, or set tailscale.keys.apiUrl if that server has Tailscale's API" -}}
{{- end -}}
{{- if eq $ts.oauthSecret $keysSecret -}}
{{- fail (printf "every tailscaled pod mounts the Secret %s. Give tailscale.oauthSecret another name" $keysSecret) -}}
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
---
# The controller fills it. Made here, since the right to create Secrets cannot be limited to one name.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $keysSecret }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
  {{- if $ts.stateNamespace }}
  annotations:
    # The nodes' identities outlast an uninstall, so the records of them do too.
    helm.sh/resource-policy: keep
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $keysSecret }}], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $stateNamespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, patch, delete]}
{{- range $namespace := list "" .Release.Namespace $stateNamespace }}
---
{{ include "byway.binding" (dict "root" $ "name" $name "account" $name "namespace" $namespace) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "byway.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: keys
  template:
    metadata:
      labels:
        {{- include "byway.labels" . | nindent 8 }}
        app.kubernetes.io/component: keys
    spec:
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: 10
      {{- /* With the node's own network and resolver: on a new cluster, the taint may keep cluster DNS from starting. */}}
      {{- include "byway.placement" . | nindent 6 }}
      dnsPolicy: Default
      {{- with merge (dict) ($keys.nodeSelector | default dict) (pick (.Values.nodeSelector | default dict) "kubernetes.io/os" "kubernetes.io/arch") }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      # Not every taint, or it would stay on a node that is down.
      tolerations:
        - {key: {{ include "byway.taintKey" . | quote }}, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
        {{- with $keys.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: keys
          {{- include "byway.image" . | nindent 10 }}
          args:
            - keys
            - --oauth-dir=/var/run/oauth
            - --secret={{ $keysSecret }}
            - --state-namespace={{ $stateNamespace }}
            - --selector=app.kubernetes.io/name=byway,app.kubernetes.io/instance={{ .Release.Name }},app.kubernetes.io/component=tailscale
            {{- range $ts.tags }}
            - {{ print "--tag=" . | quote }}
            {{- end }}
            {{- with $keys.apiUrl }}
            - {{ print "--api-url=" . | quote }}
            {{- end }}
            {{- range $keys.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if or .Values.extraEnv $keys.caConfigMap }}
          env:
            {{- if $keys.caConfigMap }}
            - {name: SSL_CERT_FILE, value: /var/run/authority/ca.crt}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          resources:
            {{- $keys.resources | default (dict "requests" (dict "cpu" "10m" "memory" "32Mi")) | toYaml | nindent 12 }}
          {{- include "byway.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: oauth, mountPath: /var/run/oauth, readOnly: true}
            {{- if $keys.caConfigMap }}
            - {name: authority, mountPath: /var/run/authority, readOnly: true}
            {{- end }}
      volumes:
        - name: oauth
          secret: {secretName: {{ $ts.oauthSecret | quote }}}
        {{- with $keys.caConfigMap }}
        - name: authority
          configMap: {name: {{ quote . }}}
        {{- end }}
{{- end }}
