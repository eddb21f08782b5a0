{{- define "viptrace.labels" -}}
app.kubernetes.io/name: viptrace
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "viptrace.metadata" -}}
name: {{ .Release.Name }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "viptrace.labels" . | nindent 2 }}
{{- end }}

{{/* A pod that starts with the CNI and cluster DNS down, and sees the whole node. */}}
{{- define "viptrace.pod" -}}
serviceAccountName: {{ .Release.Name }}
hostNetwork: true
hostPID: true
dnsPolicy: Default
enableServiceLinks: false
{{- with .Values.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
volumes:
  - name: host
    hostPath:
      path: /
  - name: state
    hostPath:
      path: {{ .Values.hostPath | quote }}
      type: DirectoryOrCreate
{{- end }}

{{/* The user's affinity. A node need match only one of its terms, so each leaves out virtual nodes. */}}
{{- define "viptrace.affinity" -}}
{{- $real := list
  (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate"))
  (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet")) -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) -}}
{{- $terms := dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" list $affinity | default (list dict) -}}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $real) }}
{{- end -}}
{{- $required := dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{- toYaml (mergeOverwrite $affinity (dict "nodeAffinity" $required)) -}}
{{- end }}

{{- define "viptrace.container" -}}
name: viptrace
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [viptrace]
securityContext:
  {{- if .Values.privileged }}
  privileged: true
  {{- else }}
  capabilities:
    drop: [ALL]
    add: [NET_ADMIN, SYS_ADMIN, SYS_PTRACE, SYS_CHROOT, NET_RAW, SYSLOG]
  {{- end }}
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
{{- end }}

{{- define "viptrace.stateArguments" -}}
- --state-dir=/var/lib/viptrace
{{- with .Values.apiServer }}
- {{ printf "--api-server=%s" . | quote }}
{{- end }}
{{- end }}
