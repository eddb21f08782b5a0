# Made from deploy/chart by `cargo xtask manifests`.
---
# Source: viptrace/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: viptrace-debug
  namespace: kube-system
  labels:
    app.kubernetes.io/name: viptrace
    app.kubernetes.io/instance: viptrace-debug
---
# Source: viptrace/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: viptrace-debug
  labels:
    app.kubernetes.io/name: viptrace
    app.kubernetes.io/instance: viptrace-debug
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
---
# Source: viptrace/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: viptrace-debug
  labels:
    app.kubernetes.io/name: viptrace
    app.kubernetes.io/instance: viptrace-debug
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: viptrace-debug
subjects:
  - kind: ServiceAccount
    name: viptrace-debug
    namespace: kube-system

---
# Source: viptrace/templates/debug-pod.yaml
apiVersion: v1
kind: Pod
metadata:
  name: viptrace-debug-pod
  namespace: kube-system
  labels:
    app.kubernetes.io/name: viptrace
    app.kubernetes.io/instance: viptrace-debug
    app.kubernetes.io/component: debug
spec:
  nodeName: node-name
  restartPolicy: Never
  serviceAccountName: viptrace-debug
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
      # It waits for `kubectl exec`, and its log names the faults that it sees meanwhile.
      args:
        - monitor
        - --duration=1h
        - --listen=127.0.0.1:0
        - --state-dir=/var/lib/viptrace
