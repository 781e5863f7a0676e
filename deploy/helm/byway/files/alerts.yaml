# A Prometheus rule file. The chart's PodMonitor sets `job` to byway, and `instance` to the node's name.
groups:
  - name: byway
    rules:
      - alert: BywayAgentDown
        expr: up{job="byway"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer."
          description: The kernel carries on with its last routes, but proxied routes are refused and no edit applies.
      - alert: BywayNotReady
        expr: byway_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} is not ready."
          description: "`byway status` says why."
      - alert: BywayExitDown
        expr: byway_exit_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The exit {{ $labels.exit }} is down on {{ $labels.instance }}."
          description: Its routes use their next exit, or refuse. `byway status` says why.
      - alert: BywayRouteRefusing
        expr: rate(byway_route_refused_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The route {{ $labels.route }} keeps refusing connections on {{ $labels.instance }}."
          description: "`byway explain` names the cause."
      - alert: BywayErrors
        expr: byway_problems{severity="error"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} reports errors."
          description: A route or a certificate is broken, and its last good version may be in use. See `byway status`.
      - alert: BywayFlowTableFilling
        expr: byway_open_flows / byway_max_flows > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The flow table on {{ $labels.instance }} is {{ $value | humanizePercentage }} full."
          description: When it is full, new connections are refused. Find the pod with `byway flows`, or raise maxFlows.
      - alert: BywayKeyExpiring
        expr: byway_exit_key_expiry_timestamp_seconds - time() < 7 * 24 * 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The key of the exit {{ $labels.exit }} on {{ $labels.instance }} expires within a week."
          description: Log the node in again, or turn off its key's expiry.
      - alert: BywayOutOfSync
        expr: time() - byway_last_sync_timestamp_seconds > 15 * 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} has lost touch with the API server."
          description: Edits do not reach it, and it cannot identify new pods. `byway status` says why.
