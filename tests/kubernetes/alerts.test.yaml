rule_files: [../../deploy/chart/files/alerts.yaml]
tests:
  - name: one dead backend is one alert
    interval: 1m
    input_series:
      - series: viptrace_finding_flows{instance="n1", cause="no_reply", scope="network", target_service="shop/web"}
        values: 12+0x20
      - series: viptrace_finding_flows{instance="n1", cause="rejected_remotely", scope="network", target_service="shop/web"}
        values: 3+0x20
      - series: viptrace_finding_flows{instance="n2", cause="backend_unreachable", scope="service", target_service="shop/web"}
        values: 9+0x20
      - series: viptrace_finding_flows{instance="n2", cause="policy_drop", scope="policy", target_service="shop/db"}
        values: 9+0x20
      - series: viptrace_status{instance="n1", status="healthy"}
        values: 1+0x20
      - series: viptrace_status{instance="n1", status="degraded"}
        values: 0+0x20
      - series: viptrace_cluster_state_age_seconds{instance="n1"}
        values: 0+0x20
      - {series: 'viptrace_node_info{instance="n1", node_name="first"}', values: 1+0x20}
      - {series: 'viptrace_node_info{instance="n2", node_name="second"}', values: 1+0x20}
      - {series: 'viptrace_node_info{instance="n3", node_name="third"}', values: 1+0x20}
    promql_expr_test:
      - expr: count(ALERTS)
        eval_time: 20m
        exp_samples: [{labels: "{}", value: 1}]
    alert_rule_test:
      - alertname: ViptraceServiceFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, target_service: shop/web}
            exp_annotations:
              summary: Flows to shop/web fail from 2 nodes, by no fault of theirs.
              node: first, second
              cause: no_reply
              runbook_url: docs/causes.md#no_reply

  - name: a node's alerts name it and the cause, and keep their labels
    interval: 1m
    input_series:
      - {series: 'viptrace_status{instance="10.0.0.7:9477", status="broken"}', values: 1+0x5}
      - {series: 'viptrace_node_info{instance="10.0.0.7:9477", node_name="n7"}', values: 1+0x5}
      - {series: 'viptrace_finding_flows{instance="10.0.0.7:9477", cause="uplink_down", scope="node"}', values: 0+0x5}
      - {series: 'viptrace_finding_flows{instance="10.0.0.7:9477", cause="no_endpoints", scope="service"}', values: 9+0x5}
      - {series: 'up{instance="10.0.0.7:9477", job="viptrace"}', values: 1+0x5 0+0x30}
    alert_rule_test:
      - alertname: ViptraceNodeBroken
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: "10.0.0.7:9477"}
            exp_annotations:
              summary: Pods on n7 cannot reach their Services. Run `viptrace status`.
              node: n7
              cause: uplink_down
              runbook_url: docs/causes.md#uplink_down
              evidence: kubectl viptrace report node/n7 --last 30m
      - alertname: ViptraceUnreachable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "10.0.0.7:9477"}
            exp_annotations:
              summary: viptrace on n7 does not answer. If the node is cut off, its flight recorder says why.
              node: n7
              evidence: kubectl viptrace report node/n7 --last 30m

  - name: a failure that is not explained fires only the alert for blindness
    interval: 1m
    input_series:
      - series: viptrace_finding_flows{instance="n1", cause="unexplained", scope="unknown", target_service="shop/web"}
        values: 9+0x20
      - {series: 'viptrace_status{instance="n1", status="unknown"}', values: 1+0x20}
      - {series: 'viptrace_cluster_state_age_seconds{instance="n1"}', values: 0+0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS)
        eval_time: 20m
        exp_samples: [{labels: '{alertname="ViptraceBlind"}', value: 1}]

  - name: each state of a node has one alert, and a blind agent has its own
    interval: 1m
    input_series:
      - {series: 'viptrace_status{instance="broken", status="broken"}', values: 1+0x20}
      - {series: 'viptrace_status{instance="degraded", status="degraded"}', values: 1+0x20}
      - {series: 'viptrace_status{instance="blip", status="degraded"}', values: 0+0x17 1 1 0}
      - {series: 'viptrace_status{instance="idle", status="unknown"}', values: 1+0x20}
      - {series: 'viptrace_hook_attached{instance="idle", hook="drop"}', values: 0+0x20}
      - {series: 'viptrace_hook_attached{instance="unhooked", hook="tc"}', values: 0+0x20}
      - {series: 'viptrace_lost_events_total{instance="flooded"}', values: 0+50x20}
      - {series: 'viptrace_lost_events_total{instance="calm"}', values: 50+0x20}
      - {series: 'up{instance="gone", job="viptrace"}', values: 0+0x20}
      - {series: 'up{instance="other", job="node"}', values: 0+0x20}
      - {series: 'viptrace_cluster_state_age_seconds{instance="broken"}', values: 0+60x20}
      - {series: 'viptrace_cluster_state_age_seconds{instance="idle"}', values: 0+60x20}
      - {series: 'viptrace_cluster_state_age_seconds{instance="degraded"}', values: 0+0x20}
      - {series: 'viptrace_cluster_state_age_seconds{instance="blip"}', values: 0+0x20}
      - {series: 'viptrace_status{instance="stateless", status="healthy"}', values: 1+0x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="ViptraceNodeBroken", instance="broken"}', value: 1}
          - {labels: '{alertname="ViptraceNodeDegraded", instance="degraded"}', value: 1}
          - {labels: '{alertname="ViptraceBlind", instance="idle"}', value: 1}
          - {labels: '{alertname="ViptraceBlind", instance="unhooked"}', value: 1}
          - {labels: '{alertname="ViptraceBlind", instance="flooded"}', value: 1}
          - {labels: '{alertname="ViptraceBlind", instance="stateless"}', value: 1}
          - {labels: '{alertname="ViptraceUnreachable", instance="gone"}', value: 1}
          - {labels: '{alertname="ViptraceClusterStateOld"}', value: 1}

  - name: findings about traffic fire their own alerts after ten minutes, and no other
    interval: 1m
    input_series:
      - {series: 'viptrace_traffic_findings{instance="n1", cause="backend_slow", scope="service", target_service="shop/web"}', values: 1+0x20}
      - {series: 'viptrace_traffic_findings{instance="n2", cause="backend_slow", scope="service", target_service="shop/web"}', values: 1+0x20}
      - {series: 'viptrace_traffic_findings{instance="n1", cause="connection_reset", scope="network", target_service="shop/db"}', values: 1+0x20}
      - {series: 'viptrace_traffic_findings{instance="n1", cause="packet_loss", scope="network", peer="n3"}', values: 1+0x20}
      - {series: 'viptrace_traffic_findings{instance="n2", cause="packet_loss", scope="network", peer="n3"}', values: 1+0x20}
      - {series: 'viptrace_traffic_findings{instance="n3", cause="packet_loss", scope="network"}', values: 1+0x20}
      - {series: 'viptrace_traffic_findings{instance="n1", cause="queue_delay", scope="node"}', values: 1+0x20}
      - {series: 'viptrace_traffic_findings{instance="n2", cause="queue_delay", scope="pod"}', values: 1+0x20}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="ViptraceBackendSlow"}', value: 1}
          - {labels: '{alertname="ViptraceRequestsReset"}', value: 1}
          - {labels: '{alertname="ViptracePacketLoss"}', value: 2}
          - {labels: '{alertname="ViptraceQueueDelay"}', value: 1}
    alert_rule_test:
      - alertname: ViptracePacketLoss
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, peer: n3}
            exp_annotations:
              summary: The network loses packets to n3.
              node: n3
              cause: packet_loss
              runbook_url: docs/causes.md#packet_loss
          - exp_labels: {severity: warning, instance: n3}
            exp_annotations:
              summary: The network loses packets from n3.
              node: n3
              cause: packet_loss
              runbook_url: docs/causes.md#packet_loss
