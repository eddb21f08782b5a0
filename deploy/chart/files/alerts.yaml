groups:
  - name: viptrace
    rules:
      - alert: ViptraceNodeBroken
        expr: max by (instance) (viptrace_status{status="broken"}) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Pods on {{ $labels.instance }} cannot reach their Services. Run `viptrace status`."

      # A node that swings between the two stays in this alert.
      - alert: ViptraceNodeDegraded
        expr: >-
          max by (instance) (viptrace_status{status=~"degraded|broken"}) == 1
          unless on (instance) ALERTS{alertname="ViptraceNodeBroken", alertstate="firing"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Some Services fail because of {{ $labels.instance }}. Run `viptrace status`."

      # One dead backend shows on every node, and under several causes. It is one alert.
      - alert: ViptraceServiceFailing
        expr: >-
          count by (target_service) (
            count by (target_service, instance) (
              viptrace_finding_flows{scope=~"service|network", target_service!=""}))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Flows to {{ $labels.target_service }} fail from {{ $value }} nodes, by no fault of theirs."

      - alert: ViptraceBackendSlow
        expr: count by (target_service) (count by (target_service, instance) (viptrace_traffic_findings{cause="backend_slow"}))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A backend of {{ $labels.target_service }} is far slower than the others, as seen from {{ $value }} nodes."

      - alert: ViptraceRequestsReset
        expr: count by (target_service) (count by (target_service, instance) (viptrace_traffic_findings{cause="connection_reset"}))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Requests to {{ or $labels.target_service \"an outside address\" }} are reset before any answer, on {{ $value }} nodes."

      # One lossy node shows on all the others. It is one alert.
      - alert: ViptracePacketLoss
        expr: >-
          count by (peer) (viptrace_traffic_findings{cause="packet_loss", peer!=""})
          or count by (instance) (viptrace_traffic_findings{cause="packet_loss", peer=""})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The network loses packets {{ if $labels.peer }}to {{ $labels.peer }}{{ else }}from {{ $labels.instance }}{{ end }}."

      - alert: ViptraceQueueDelay
        expr: count by (instance) (viptrace_traffic_findings{cause="queue_delay", scope="node"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Packets wait long in a queue on {{ $labels.instance }}. Its verdict says who fills it."

      - alert: ViptraceBlind
        expr: >-
          count by (instance) (
            viptrace_status{status="unknown"} == 1
            or viptrace_hook_attached{hook=~"tc|drop"} == 0
            or (viptrace_status unless on (instance) viptrace_cluster_state_age_seconds)
            or increase(viptrace_lost_events_total[5m]) > 0)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "viptrace cannot tell whether {{ $labels.instance }} is healthy. Run `viptrace doctor` there."

      - alert: ViptraceUnreachable
        expr: max by (instance) (up{job=~".*viptrace.*"}) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "viptrace on {{ $labels.instance }} does not answer. If the node is cut off, its flight recorder says why."

      - alert: ViptraceClusterStateOld
        expr: count(viptrace_cluster_state_age_seconds > 600)
        labels:
          severity: info
        annotations:
          summary: "viptrace on {{ $value }} nodes has not heard from the API for 10 minutes."
