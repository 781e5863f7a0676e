# Every pod reaches the whole tailnet. This cluster's pods have addresses inside the tailnet's range,
# so `cluster` keeps their traffic to one another out of the tunnel.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tailnet
  namespace: byway
  labels:
    byway/routes: "true"
data:
  routes.yaml: |
    cluster: [100.96.0.0/16]
    exits:
      tailnet: {interface: tailscale0}
    routes:
      - name: tailnet
        match: [100.64.0.0/10, "fd7a:115c:a1e0::/48"]
        via: tailnet
