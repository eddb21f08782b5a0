# Made from deploy/chart by `cargo xtask manifests`.
---
# Source: viptrace/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: viptrace
  namespace: kube-system
  labels:
    app.kubernetes.io/name: viptrace
    app.kubernetes.io/instance: viptrace
---
# Source: viptrace/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: viptrace
  labels:
    app.kubernetes.io/name: viptrace
    app.kubernetes.io/instance: viptrace
rules:
  - apiGroups: [""]
    resources: [nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
  - apiGroups: [policy.networking.k8s.io]
    resources: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [crd.antrea.io]
    resources: [clusternetworkpolicies, networkpolicies]
    verbs: [list, watch]
  - apiGroups: [k8s.ovn.org]
    resources: [egressfirewalls]
    verbs: [list, watch]
  - apiGroups: [cilium.io]
    resources: [ciliumnetworkpolicies, ciliumclusterwidenetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [crd.projectcalico.org]
    resources: [networkpolicies, globalnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
---
# Source: viptrace/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: viptrace
  labels:
    app.kubernetes.io/name: viptrace
    app.kubernetes.io/instance: viptrace
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: viptrace
subjects:
  - kind: ServiceAccount
    name: viptrace
    namespace: kube-system
---
# Source: viptrace/templates/rbac.yaml
# A Node's Events live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: viptrace
  namespace: default
  labels:
    app.kubernetes.io/name: viptrace
    app.kubernetes.io/instance: viptrace
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Source: viptrace/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: viptrace
  namespace: default
  labels:
    app.kubernetes.io/name: viptrace
    app.kubernetes.io/instance: viptrace
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: viptrace
subjects:
  - kind: ServiceAccount
    name: viptrace
    namespace: kube-system

---
# Source: viptrace/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: viptrace
  namespace: kube-system
  labels:
    app.kubernetes.io/name: viptrace
    app.kubernetes.io/instance: viptrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: viptrace
      app.kubernetes.io/instance: viptrace
      app.kubernetes.io/component: monitor
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: viptrace
        app.kubernetes.io/instance: viptrace
        app.kubernetes.io/component: monitor
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9477"
    spec:
      serviceAccountName: viptrace
      hostNetwork: true
      hostPID: true
      dnsPolicy: Default
      enableServiceLinks: false
      tolerations:
        - operator: Exists
      volumes:
        - name: host
          hostPath:
            path: /
        - name: state
          hostPath:
            path: "/var/lib/viptrace"
            type: DirectoryOrCreate
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
      containers:
        - name: viptrace
          image: "localhost/viptrace:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [viptrace]
          securityContext:
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: HOST_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          volumeMounts:
            # For cgroup v2, the CNI's configuration, pods' namespaces, and the node's own nft and iptables.
            - name: host
              mountPath: /host
              readOnly: true
              mountPropagation: HostToContainer
            - name: state
              mountPath: /var/lib/viptrace
          args:
            - monitor
            - --listen=[$(HOST_IP)]:9477
            - --listen=127.0.0.1:9477
            - --window=60s
            - --state-dir=/var/lib/viptrace
            - --record-dir=/var/lib/viptrace/recordings
            - --record-size=100MB
            - --publish
          ports:
            - name: http
              containerPort: 9477
          # These describe the daemon. It stays ready on a broken node, even one without its address.
          readinessProbe:
            httpGet:
              host: 127.0.0.1
              path: /readyz
              port: http
          livenessProbe:
            httpGet:
              host: 127.0.0.1
              path: /healthz
              port: http
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            limits: {}
            requests:
              cpu: 20m
              memory: 128Mi
