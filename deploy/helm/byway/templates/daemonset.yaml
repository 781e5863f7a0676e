{{- /* Admission would accept the DaemonSet and then refuse each pod, out of the installer's sight. */ -}}
{{- $level := lookup "v1" "Namespace" "" .Release.Namespace | dig "metadata" "labels" "pod-security.kubernetes.io/enforce" "privileged" -}}
{{- if ne $level "privileged" -}}
{{- fail (printf "the namespace %s enforces the Pod Security level %s, which forbids the agent's host network, host paths and capabilities. Run: %s" .Release.Namespace $level (include "byway.podSecurityFix" .)) -}}
{{- end -}}
{{- $health := .Values.health -}}
{{- $tailscale := .Values.tailscale | default dict -}}
{{- $rollout := .Values.rollout | default dict -}}
{{- $surge := dig "surge" true $rollout -}}
{{- $drain := int (dig "drainSeconds" 3600 $rollout) -}}
{{- $nri := dig "enabled" true (.Values.nri | default dict) -}}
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
      {{- include "byway.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: agent
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ ternary .Values.maxUnavailable 0 $surge }}
      maxUnavailable: {{ ternary 0 .Values.maxUnavailable $surge }}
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
      terminationGracePeriodSeconds: {{ add $drain 60 }}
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
            - --daemonset={{ include "byway.name" . }}
            - --handover-drain={{ $drain }}
            - --max-flows={{ int .Values.maxFlows }}
            - {{ printf (ternary "--health-listen=[%s]:%d" "--health-listen=%s:%d" (contains ":" $health.address)) $health.address (int $health.port) | quote }}
            {{- if (.Values.flowLog | default dict).enabled }}
            - --flow-log=-
            {{- end }}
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
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: BYWAY_GENERATION
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['pod-template-generation']"}
            {{- if $nri }}
            - {name: BYWAY_NRI_DIR, value: /host/opt/nri}
            {{- end }}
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
            terminationGracePeriodSeconds: 10
          readinessProbe:
            {{- include "byway.probe" (dict "health" $health "path" "/readyz") | nindent 12 }}
            periodSeconds: 2
            {{- if $surge }}
            # The old agent answers until the new one has the port. By then the new one has taken over, or has ended.
            initialDelaySeconds: 5
            {{- end }}
          volumeMounts:
            - {name: bpffs, mountPath: /host/bpf}
            - {name: state, mountPath: /run/byway}
            - {name: data, mountPath: /var/lib/byway}
            {{- if $nri }}
            - {name: opt, mountPath: /host/opt}
            - {name: nri, mountPath: /run/nri, readOnly: true}
            {{- end }}
            {{- if $tailscale.enabled }}
            - {name: tailscale, mountPath: /run/byway-tailscale, readOnly: true}
            {{- end }}
            {{- if $tailscale.hostSocketDir }}
            - {name: host-tailscale, mountPath: /var/run/tailscale, readOnly: true}
            {{- end }}
            {{- if .Values.cniDir }}
            - {name: cni, mountPath: /var/lib/cni, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: state
          hostPath: {path: /run/byway, type: DirectoryOrCreate}
        - name: data
          hostPath: {path: /var/lib/byway, type: DirectoryOrCreate}
        {{- if $nri }}
        # Not /opt/nri, which the kubelet could not make where /opt is read-only.
        - name: opt
          hostPath: {path: /opt, type: DirectoryOrCreate}
        - name: nri
          hostPath: {path: /run/nri, type: DirectoryOrCreate}
        {{- end }}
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
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
