{{- if .Values.monitor.enabled -}}
{{- $monitor := .Values.monitor -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "viptrace.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "viptrace.labels" . | nindent 6 }}
      app.kubernetes.io/component: monitor
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        {{- include "viptrace.labels" . | nindent 8 }}
        app.kubernetes.io/component: monitor
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ $monitor.port | quote }}
    spec:
      {{- include "viptrace.pod" . | nindent 6 }}
      priorityClassName: {{ $monitor.priorityClassName | quote }}
      nodeSelector:
        {{- toYaml $monitor.nodeSelector | nindent 8 }}
      affinity:
        {{- include "viptrace.affinity" . | nindent 8 }}
      containers:
        - {{ include "viptrace.container" . | indent 10 | trim }}
          args:
            - monitor
            - --listen=[$(HOST_IP)]:{{ $monitor.port }}
            - --listen=127.0.0.1:{{ $monitor.port }}
            - --window={{ $monitor.window }}
            {{- include "viptrace.stateArguments" . | nindent 12 }}
            {{- with $monitor.recordSize }}
            - --record-dir=/var/lib/viptrace/recordings
            - --record-size={{ . }}
            {{- end }}
            {{- if $monitor.publish }}
            - --publish
            {{- end }}
            {{- if not $monitor.probe }}
            - --no-probe
            {{- end }}
            {{- if not $monitor.peers }}
            - --no-peers
            {{- end }}
            {{- range $monitor.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ $monitor.port }}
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
            {{- toYaml $monitor.resources | nindent 12 }}
{{- end }}
