{{- if and .Values.taint.remove .Values.taint.admissionPolicy -}}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version -}}
{{- fail "confining the agent's right to patch nodes needs Kubernetes 1.30. Set taint.remove=false to do without the right, or taint.admissionPolicy=false to leave it unconfined" -}}
{{- end -}}
{{- $name := include "byway.name" . -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
    # As maps, so that fields which Kubernetes adds later are compared too.
    - {name: after, expression: dyn(object)}
    - {name: before, expression: dyn(oldObject)}
  validations:
    - message: a byway agent may change only its own node
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
        == [object.metadata.name]
    - message: a byway agent may only remove the {{ include "byway.taintKey" . }} taint
      expression: >-
        variables.after.spec.?taints.orValue([])
        == variables.before.spec.?taints.orValue([]).filter(taint, taint.key != '{{ include "byway.taintKey" . }}')
    - message: a byway agent may change nothing of a node but that taint
      expression: >-
        ['metadata', 'spec'].all(part, [variables.before, variables.after].all(node,
        node[part].all(field, field in ['managedFields', 'taints']
        || variables.before[part][?field] == variables.after[part][?field])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "byway.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
