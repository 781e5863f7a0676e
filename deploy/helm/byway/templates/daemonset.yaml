{{- /* Admission would accept the DaemonSet and then refuse each pod, out of the installer's sight. */ -}}
{{- $level := lookup "v1" "Namespace" "" .Release.Namespace | dig "metadata" "labels" "pod-security.kubernetes.io/enforce" "privileged" -}}
{{- if ne $level "privileged" -}}
{{- fail (printf "the namespace %s enforces the Pod Security level %s, which forbids the agent's host network, host paths and capabilities. Run: %s" .Release.Namespace $level (include "byway.podSecurityFix" .)) -}}
{{- end -}}
{{- $health := .Values.health -}}
{{- $tailscale := .Values.tailscale | default dict -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "byway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "byway.labels" . | nindent 6 }}
      app.kubernetes.io/component: agent
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A surge pod would wait for the old agent's lock, and the old pod for it to be ready.
      maxSurge: 0
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "byway.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "byway.name" . }}
      terminationGracePeriodSeconds: 10
      {{- include "byway.placement" . | nindent 6 }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
        {{- include "byway.affinity" . | nindent 8 }}
      tolerations:
        - {key: {{ include "byway.taintKey" . | quote }}, operator: Exists}
        {{- with .Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- if .Values.mountBpffs }}
      initContainers:
        - name: mount-bpffs
          {{- include "byway.image" . | nindent 10 }}
          args: [mount-bpffs, /host/bpf]
          resources:
            {{- include "byway.resources" . | nindent 12 }}
          securityContext:
            # Kubernetes lets only a privileged container's mounts reach the node.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: bpffs, mountPath: /host/bpf, mountPropagation: Bidirectional}
      {{- end }}
      containers:
        - name: agent
          {{- include "byway.image" . | nindent 10 }}
          args:
            - agent
            - --kube
            - --max-flows={{ int .Values.maxFlows }}
            - {{ printf (ternary "--health-listen=[%s]:%d" "--health-listen=%s:%d" (contains ":" $health.address)) $health.address (int $health.port) | quote }}
            {{- if .Values.teams.enabled }}
            - --teams
            {{- end }}
            {{- if .Values.services.enabled }}
            - --services
            {{- with .Values.services.tailnetExit }}
            - {{ print "--tailnet-exit=" . | quote }}
            {{- end }}
            {{- end }}
            {{- if (.Values.door | default dict).enabled }}
            - --proxy-listen=:{{ int (.Values.door.port | default 1055) }}
            {{- end }}
            {{- if ne (include "byway.taintKey" .) "byway/not-ready" }}
            - --not-ready-taint={{ .Values.taint.key }}
            {{- end }}
            - --cluster-domain={{ .Values.clusterDomain }}
            {{- range .Values.virtualPools }}
            - {{ print "--virtual-pool=" . | quote }}
            {{- end }}
            {{- if $tailscale.enabled }}
            - --tailscale-socket=/run/byway-tailscale/tailscaled.sock
            {{- end }}
            {{- with include "byway.servingArgs" . | trim }}
            {{- nindent 12 . }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if dig "podMonitor" "enabled" false (.Values.metrics | default dict) }}
          ports:
            - {name: metrics, containerPort: {{ int $health.port }}}
          {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # Not at /sys/fs/bpf, where the runtimes' default AppArmor profiles forbid writing.
            - {name: BYWAY_PIN_DIR, value: /host/bpf/byway}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          resources:
            {{- include "byway.resources" . | nindent 12 }}
          securityContext:
            # Kubernetes hands added capabilities only to root.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # NET_RAW is for a `probe` by ping.
              add: [BPF, NET_ADMIN, NET_RAW, PERFMON]
            seccompProfile:
              {{- .Values.seccompProfile | default (dict "type" "RuntimeDefault") | toYaml | nindent 14 }}
            {{- with .Values.seLinuxOptions }}
            seLinuxOptions:
              {{- toYaml . | nindent 14 }}
            {{- end }}
          livenessProbe:
            {{- include "byway.probe" (dict "health" $health "path" "/healthz") | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
          readinessProbe:
            {{- include "byway.probe" (dict "health" $health "path" "/readyz") | nindent 12 }}
            periodSeconds: 2
          volumeMounts:
            - {name: bpffs, mountPath: /host/bpf}
            - {name: state, mountPath: /run/byway}
            {{- if $tailscale.enabled }}
            - {name: tailscale, mountPath: /run/byway-tailscale, readOnly: true}
            {{- end }}
            {{- if $tailscale.hostSocketDir }}
            - {name: host-tailscale, mountPath: /var/run/tailscale, readOnly: true}
            {{- end }}
            {{- if .Values.cniDir }}
            - {name: cni, mountPath: /var/lib/cni, readOnly: true}
            {{- end }}
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: state
          hostPath: {path: /run/byway, type: DirectoryOrCreate}
        {{- if $tailscale.enabled }}
        - name: tailscale
          hostPath: {path: /run/byway-tailscale, type: DirectoryOrCreate}
        {{- end }}
        {{- with $tailscale.hostSocketDir }}
        - name: host-tailscale
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with .Values.cniDir }}
        - name: cni
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
