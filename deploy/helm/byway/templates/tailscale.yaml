{{- $ts := include "byway.tailscale.values" . | fromJson -}}
{{- if $ts.enabled -}}
{{- $name := include "byway.tailscale.name" . -}}
{{- $stateNamespace := include "byway.tailscale.stateNamespace" . -}}
{{- $keysSecret := include "byway.tailscale.keysSecret" . -}}
{{- if and $ts.authKeySecret $ts.oauthSecret -}}
{{- fail "tailscale.authKeySecret and tailscale.oauthSecret are two ways to log in. Set only one" -}}
{{- end -}}
{{- range compact (list $ts.authKeySecret $ts.oauthSecret $keysSecret) -}}
{{- if eq . (($.Values.tls | default dict).secret | default "") -}}
{{- fail (printf "`tls.secret` would let the agents read %s, which adds devices to the tailnet. Name a kubernetes.io/tls Secret" .) -}}
{{- end -}}
{{- if has . ($.Values.secrets | default list) -}}
{{- fail (printf "`secrets` would let the agents read %s, which adds devices to the tailnet. They do not need it: take it out of `secrets`" .) -}}
{{- end -}}
{{- end -}}
{{- if eq $stateNamespace .Release.Namespace -}}
{{- fail (printf "tailscaled may read every Secret in its state namespace, so that cannot be the release's own, %s. Set tailscale.stateNamespace to another, which exists and holds nothing else" $stateNamespace) -}}
{{- end -}}
{{- if eq ($ts.stateNamespace | default "") $name -}}
{{- fail (printf "%s is the namespace that the chart makes, and Helm would delete it with every node's identity. Set tailscale.stateNamespace to another, or leave it empty" $name) -}}
{{- end -}}
{{- if not $ts.stateNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $stateNamespace }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
---
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
---
# Nodes' names are not known here, and RBAC has no patterns. So their Secrets have a namespace to themselves.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $stateNamespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, update, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $stateNamespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
---
# Nothing in this pod may depend on byway's version: a change to it restarts the tunnel.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "byway.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: tailscale
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "byway.labels" . | nindent 8 }}
        app.kubernetes.io/component: tailscale
      annotations:
        byway/state-namespace: {{ $stateNamespace | quote }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      {{- include "byway.placement" . | nindent 6 }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations:
        - {key: {{ include "byway.taintKey" . | quote }}, operator: Exists}
        {{- with .Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: tailscale
          image: {{ printf "%s:%s" $ts.image.repository $ts.image.tag | quote }}
          imagePullPolicy: {{ $ts.image.pullPolicy }}
          command:
            - sh
            - -c
            - |
              {{- .Files.Get "files/start-tailscale.sh" | trim | nindent 14 }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: TS_USERSPACE, value: "false"}
            - {name: TS_KUBE_SECRET, value: $(NODE_NAME)}
            # The node's resolver does not know kubernetes.default.svc.
            - {name: TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV, value: "true"}
            - {name: TS_SOCKET, value: /var/run/tailscale/tailscaled.sock}
            - {name: TS_STATE_DIR, value: /var/run/scratch}
            - {name: TS_LOGS_DIR, value: /var/run/scratch}
            # A login or an approval by hand takes longer than the default minute.
            - {name: TS_BOOT_TIMEOUT, value: 24h}
            - {name: TS_NO_LOGS_NO_SUPPORT, value: {{ not $ts.uploadLogs | quote }}}
            - {name: ACCEPT_ROUTES, value: {{ not (not $ts.acceptRoutes) | quote }}}
            - {name: EXIT_NODE, value: {{ $ts.exitNode | default "" | quote }}}
            - {name: LOGIN_SERVER, value: {{ $ts.loginServer | default "" | quote }}}
            - name: LOGIN_SCRIPT
              value: |
                {{- .Files.Get "files/log-in.sh" | trim | nindent 16 }}
            {{- if $ts.caConfigMap }}
            # Go reads this besides the image's own CAs.
            - {name: SSL_CERT_DIR, value: /var/run/ca}
            {{- end }}
            {{- if $ts.oauthSecret }}
            {{- if $ts.extraArgs }}
            {{- fail "tailscale.extraArgs does not go with tailscale.oauthSecret, with which `tailscale up` is never run; remove one" }}
            {{- end }}
            {{- $settings := dict "Version" "alpha0" "Locked" false "NetfilterMode" "off" "acceptDNS" false "exitNode" "" }}
            {{- with $ts.loginServer }}
            {{- $_ := set $settings "ServerURL" . }}
            {{- end }}
            - {name: TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR, value: /var/run/scratch/config}
            - {name: KEY_FILE, value: /var/run/keys/$(NODE_NAME)}
            - {name: SETTINGS, value: {{ toJson $settings | quote }}}
            {{- else }}
            {{- $flags := list "--reset" "--netfilter-mode=off" }}
            {{- with $ts.loginServer }}
            {{- $flags = append $flags (print "--login-server=" .) }}
            {{- end }}
            {{- with $ts.tags }}
            {{- $flags = append $flags (print "--advertise-tags=" (join "," .)) }}
            {{- end }}
            # With `true`, changed flags would never reach a node that is logged in.
            - {name: TS_AUTH_ONCE, value: "false"}
            - {name: TS_ACCEPT_DNS, value: "false"}
            - {name: TS_HOSTNAME, value: $(NODE_NAME)}
            - {name: TS_EXTRA_ARGS, value: {{ concat $flags ($ts.extraArgs | default list) | join " " | quote }}}
            {{- if $ts.authKeySecret }}
            # containerboot puts this among the arguments of `tailscale up`, so it must not be the key itself.
            - {name: TS_AUTHKEY, value: "file:/var/run/keys/authkey"}
            {{- end }}
            {{- end }}
            {{- with $ts.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          resources:
            {{- toYaml $ts.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if $ts.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
            {{- with .Values.seLinuxOptions }}
            seLinuxOptions:
              {{- toYaml . | nindent 14 }}
            {{- end }}
          readinessProbe:
            exec:
              # A failed probe's output becomes an Event, and this one's may hold the login URL.
              command: [sh, -c, 'test -e /var/run/scratch/standing-by || tailscale status --peers=false >/dev/null 2>&1']
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - {name: tun, mountPath: /dev/net/tun}
            - {name: socket, mountPath: /var/run/tailscale}
            - {name: scratch, mountPath: /var/run/scratch}
            - {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            {{- if or $ts.authKeySecret $ts.oauthSecret }}
            - {name: keys, mountPath: /var/run/keys, readOnly: true}
            {{- end }}
            {{- if $ts.caConfigMap }}
            - {name: ca, mountPath: /var/run/ca, readOnly: true}
            {{- end }}
      volumes:
        # Without it, containerboot would need CAP_MKNOD to make the device file.
        - name: tun
          hostPath: {path: /dev/net/tun, type: CharDevice}
        - name: socket
          hostPath: {path: /run/byway-tailscale, type: DirectoryOrCreate}
        - name: scratch
          emptyDir: {medium: Memory}
        # The usual account files, but for `namespace`, which is where tailscaled keeps its state.
        - name: account
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items:
                    - path: namespace
                      fieldRef: {fieldPath: "metadata.annotations['byway/state-namespace']"}
        {{- with $ts.caConfigMap }}
        - name: ca
          configMap: {name: {{ . | quote }}}
        {{- end }}
        {{- if $ts.oauthSecret }}
        - name: keys
          secret: {secretName: {{ $keysSecret }}, optional: true}
        {{- else if $ts.authKeySecret }}
        - name: keys
          secret:
            secretName: {{ $ts.authKeySecret | quote }}
            items: [{key: authkey, path: authkey}]
        {{- end }}
{{- end }}
