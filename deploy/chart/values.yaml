image:
  # Where you pushed the image. The default is its name on a node that has imported the archive.
  repository: localhost/viptrace
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
# If false, the pods get six capabilities and no others. docs/security.md lists them.
privileged: true
# Every taint is tolerated, since a tainted node is the one most likely to need a look.
tolerations:
  - operator: Exists
# For the monitor. Virtual nodes, such as Fargate's, are always left out.
affinity: {}

# A URL of the API that is not its Service's VIP. Without it, a node whose VIP is broken reaches the
# API only if it has saved the API's endpoints before.
apiServer: ""
# Cluster state and recordings, on the node.
hostPath: /var/lib/viptrace

monitor:
  enabled: true
  # Write a Node condition and Events, for `viptrace status`.
  publish: true
  window: 60s
  # Probe the API and DNS Services, so that an idle node has a verdict.
  probe: true
  # Also probe endpoints on a few other nodes at a time, so that `status` can name a node that is cut off.
  peers: true
  # The flight recorder's size on each node. Empty turns it off.
  recordSize: 100MB
  # Served on the node's address, with no authentication.
  port: 9477
  extraArgs: []
  nodeSelector:
    kubernetes.io/os: linux
  priorityClassName: system-node-critical
  resources:
    requests:
      cpu: 20m
      memory: 128Mi
    # There is no limit unless you set one, such as {memory: 256Mi}. docs/monitor.md gives sizes.
    limits: {}

debug:
  # Also run a pod on this node, to `kubectl exec` into. It ends after an hour.
  node: ""

# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  # Where you serve the manual's folder. Each alert's runbook_url leads into it.
  manualUrl: docs
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
