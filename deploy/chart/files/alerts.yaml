# Annotations look up the node's name and the cause, so that an alert stays the same while its cause changes.
groups:
  - name: viptrace
    rules:
      - alert: ViptraceNodeBroken
        expr: max by (instance) (viptrace_status{status="broken"}) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            Pods on {{ with printf "last_over_time(viptrace_node_info{instance=%q}[1d])" $labels.instance | query }}{{ . | first | label "node_name" }}{{ else }}{{ $labels.instance }}{{ end }} cannot reach their Services. Run `viptrace status`.
          node: &node >-
            {{ with printf "last_over_time(viptrace_node_info{instance=%q}[1d])" $labels.instance | query }}{{ . | first | label "node_name" }}{{ else }}{{ $labels.instance }}{{ end }}
          cause: &cause >-
            {{ with printf "topk(1, sum by (cause) (viptrace_finding_flows{instance=%q, scope='node'}))" $labels.instance | query }}{{ . | first | label "cause" }}{{ end }}
          runbook_url: &section >-
            docs/causes.md{{ with printf "topk(1, sum by (cause) (viptrace_finding_flows{instance=%q, scope='node'}))" $labels.instance | query }}#{{ . | first | label "cause" }}{{ end }}
          evidence: &evidence >-
            kubectl viptrace report node/{{ with printf "last_over_time(viptrace_node_info{instance=%q}[1d])" $labels.instance | query }}{{ . | first | label "node_name" }}{{ else }}{{ $labels.instance }}{{ end }} --last 30m

      # A node that swings between the two stays in this alert.
      - alert: ViptraceNodeDegraded
        expr: >-
          max by (instance) (viptrace_status{status=~"degraded|broken"}) == 1
          unless on (instance) ALERTS{alertname="ViptraceNodeBroken", alertstate="firing"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Some Services fail because of {{ with printf "last_over_time(viptrace_node_info{instance=%q}[1d])" $labels.instance | query }}{{ . | first | label "node_name" }}{{ else }}{{ $labels.instance }}{{ end }}. Run `viptrace status`.
          node: *node
          cause: *cause
          runbook_url: *section
          evidence: *evidence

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
          node: >-
            {{ range $at, $it := printf "topk(5, count by (node_name) (viptrace_node_info and on (instance) viptrace_finding_flows{target_service=%q, scope=~'service|network'}))" $labels.target_service | query | sortByLabel "node_name" }}{{ if $at }}, {{ end }}{{ label "node_name" $it }}{{ end }}
          cause: >-
            {{ with printf "topk(1, sum by (cause) (viptrace_finding_flows{target_service=%q, scope=~'service|network'}))" $labels.target_service | query }}{{ . | first | label "cause" }}{{ end }}
          runbook_url: >-
            docs/causes.md{{ with printf "topk(1, sum by (cause) (viptrace_finding_flows{target_service=%q, scope=~'service|network'}))" $labels.target_service | query }}#{{ . | first | label "cause" }}{{ end }}

      - alert: ViptraceBackendSlow
        expr: count by (target_service) (count by (target_service, instance) (viptrace_traffic_findings{cause="backend_slow"}))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A backend of {{ $labels.target_service }} is far slower than the others, as seen from {{ $value }} nodes."
          node: >-
            {{ range $at, $it := printf "topk(5, count by (node_name) (viptrace_node_info and on (instance) viptrace_traffic_findings{target_service=%q, cause='backend_slow'}))" $labels.target_service | query | sortByLabel "node_name" }}{{ if $at }}, {{ end }}{{ label "node_name" $it }}{{ end }}
          cause: backend_slow
          runbook_url: docs/causes.md#backend_slow

      - alert: ViptraceRequestsReset
        expr: count by (target_service) (count by (target_service, instance) (viptrace_traffic_findings{cause="connection_reset"}))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Requests to {{ or $labels.target_service \"an outside address\" }} are reset before any answer, on {{ $value }} nodes."
          node: >-
            {{ range $at, $it := printf "topk(5, count by (node_name) (viptrace_node_info and on (instance) viptrace_traffic_findings{target_service=%q, cause='connection_reset'}))" $labels.target_service | query | sortByLabel "node_name" }}{{ if $at }}, {{ end }}{{ label "node_name" $it }}{{ end }}
          cause: connection_reset
          runbook_url: docs/causes.md#connection_reset

      # One lossy node shows on all the others. It is one alert.
      - alert: ViptracePacketLoss
        expr: >-
          count by (peer) (viptrace_traffic_findings{cause="packet_loss", peer!=""})
          or count by (instance) (viptrace_traffic_findings{cause="packet_loss", peer=""})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The network loses packets {{ if $labels.peer }}to {{ $labels.peer }}{{ else }}from {{ with printf "last_over_time(viptrace_node_info{instance=%q}[1d])" $labels.instance | query }}{{ . | first | label "node_name" }}{{ else }}{{ $labels.instance }}{{ end }}{{ end }}.
          node: >-
            {{ if $labels.peer }}{{ $labels.peer }}{{ else }}{{ with printf "last_over_time(viptrace_node_info{instance=%q}[1d])" $labels.instance | query }}{{ . | first | label "node_name" }}{{ else }}{{ $labels.instance }}{{ end }}{{ end }}
          cause: packet_loss
          runbook_url: docs/causes.md#packet_loss

      - alert: ViptraceQueueDelay
        expr: count by (instance) (viptrace_traffic_findings{cause="queue_delay", scope="node"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Packets wait long in a queue on {{ with printf "last_over_time(viptrace_node_info{instance=%q}[1d])" $labels.instance | query }}{{ . | first | label "node_name" }}{{ else }}{{ $labels.instance }}{{ end }}. Its verdict says who fills it.
          node: *node
          cause: queue_delay
          runbook_url: docs/causes.md#queue_delay
          evidence: *evidence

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
          summary: >-
            viptrace cannot tell whether {{ with printf "last_over_time(viptrace_node_info{instance=%q}[1d])" $labels.instance | query }}{{ . | first | label "node_name" }}{{ else }}{{ $labels.instance }}{{ end }} is healthy. Run `viptrace doctor` there.
          node: *node
          cause: >-
            {{ with printf "viptrace_finding_flows{instance=%q, scope='unknown'}" $labels.instance | query }}{{ . | first | label "cause" }}{{ end }}
          runbook_url: >-
            docs/causes.md{{ with printf "viptrace_finding_flows{instance=%q, scope='unknown'}" $labels.instance | query }}#{{ . | first | label "cause" }}{{ end }}
          evidence: *evidence

      - alert: ViptraceUnreachable
        expr: max by (instance) (up{job=~".*viptrace.*"}) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            viptrace on {{ with printf "last_over_time(viptrace_node_info{instance=%q}[1d])" $labels.instance | query }}{{ . | first | label "node_name" }}{{ else }}{{ $labels.instance }}{{ end }} does not answer. If the node is cut off, its flight recorder says why.
          node: *node
          evidence: *evidence

      - alert: ViptraceClusterStateOld
        expr: count(viptrace_cluster_state_age_seconds > 600)
        labels:
          severity: info
        annotations:
          summary: "viptrace on {{ $value }} nodes has not heard from the API for 10 minutes."
