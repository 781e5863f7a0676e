# For `promtool test rules`. The node `well` is healthy or recovers in time, and must raise nothing.
rule_files: [../../../deploy/helm/byway/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="byway", instance="ill"}', values: 0x30}
      - {series: 'up{job="byway", instance="well"}', values: 1x27 0 0 0}
      - {series: 'up{job="other", instance="well"}', values: 0x30}
      - {series: 'byway_ready{instance="ill"}', values: 0x30}
      - {series: 'byway_ready{instance="well"}', values: 1x27 0 0 0}
      - {series: 'byway_exit_up{instance="ill", exit="office"}', values: 0x30}
      - {series: 'byway_exit_up{instance="well", exit="office"}', values: 1x29 0}
      - {series: 'byway_route_refused_total{instance="ill", route="a/git"}', values: 0+3x30}
      - {series: 'byway_route_refused_total{instance="well", route="a/git"}', values: 0x27 9 9 9}
      - {series: 'byway_problems{instance="ill", severity="error"}', values: 1x30}
      - {series: 'byway_problems{instance="well", severity="warning"}', values: 1x30}
      - {series: 'byway_open_flows{instance="ill"}', values: 90x30}
      - {series: 'byway_open_flows{instance="well"}', values: 80x30}
      - {series: 'byway_max_flows{instance="ill"}', values: 100x30}
      - {series: 'byway_max_flows{instance="well"}', values: 100x30}
      - {series: 'byway_exit_key_expiry_timestamp_seconds{instance="ill", exit="tailnet"}', values: 500000x30}
      - {series: 'byway_exit_key_expiry_timestamp_seconds{instance="well", exit="tailnet"}', values: 700000x30}
      - {series: 'byway_last_sync_timestamp_seconds{instance="ill"}', values: 0x30}
      - {series: 'byway_last_sync_timestamp_seconds{instance="well"}', values: 0+60x30}
    promql_expr_test:
      - eval_time: 30m
        expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="BywayAgentDown", instance="ill"}'}
          - {value: 1, labels: '{alertname="BywayNotReady", instance="ill"}'}
          - {value: 1, labels: '{alertname="BywayExitDown", instance="ill"}'}
          - {value: 1, labels: '{alertname="BywayRouteRefusing", instance="ill"}'}
          - {value: 1, labels: '{alertname="BywayErrors", instance="ill"}'}
          - {value: 1, labels: '{alertname="BywayFlowTableFilling", instance="ill"}'}
          - {value: 1, labels: '{alertname="BywayKeyExpiring", instance="ill"}'}
          - {value: 1, labels: '{alertname="BywayOutOfSync", instance="ill"}'}
    alert_rule_test:
      - eval_time: 30m
        alertname: BywayFlowTableFilling
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations:
              summary: The flow table on ill is 90% full.
              description: When it is full, new connections are refused. Find the pod with `byway flows`, or raise maxFlows.
