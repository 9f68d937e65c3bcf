{{- if .Values.metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{- merge (dict) .Values.metrics.podMonitor.labels (include "weightfs.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "weightfs.labels" . | nindent 6 }}
      app.kubernetes.io/component: driver
  podMetricsEndpoints:
    - port: metrics
{{- end }}
