# Pods labelled git=allowed in the namespace ci reach git.example.com through the node's tailscale0.
apiVersion: v1
kind: ConfigMap
metadata:
  name: git
  namespace: byway
  labels:
    byway/routes: "true"
data:
  routes.yaml: |
    exits:
      tailnet: {interface: tailscale0}
    routes:
      - name: git
        match: git.example.com
        from:
          namespaces: ci
          labels: git=allowed
        via: tailnet
