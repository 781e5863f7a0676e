# Routes as chart values: helm upgrade --install … --values deploy/examples/values.yaml
config:
  exits:
    tailnet: {interface: tailscale0}
  routes:
    - name: database
      match: 100.64.0.20
      ports: 5432/tcp
      via: tailnet
