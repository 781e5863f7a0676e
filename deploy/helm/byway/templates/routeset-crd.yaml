{{- if dig "enabled" true (.Values.routeSets | default dict) -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: routesets.egress.byway
  labels:
    {{- include "byway.labels" . | nindent 4 }}
  annotations:
    # Deleting it would delete every RouteSet.
    helm.sh/resource-policy: keep
spec:
  group: egress.byway
  scope: Namespaced
  names: {kind: RouteSet, listKind: RouteSetList, plural: routesets, singular: routeset}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Accepted, type: string, jsonPath: '.status.conditions[?(@.type=="Accepted")].status'}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          description: Exits and routes for byway.
          type: object
          required: [spec]
          properties:
            spec: {{ .Files.Get "files/routeset-spec.json" | fromJson | toJson }}
            status:
              type: object
              # Without it, Flux would take a RouteSet with no status for ready.
              default: {observedGeneration: -1}
              properties:
                observedGeneration: {type: integer, format: int64}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
{{- end }}
