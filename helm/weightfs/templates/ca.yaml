{{- if .Values.caBundle }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-ca
  labels: {{- include "weightfs.labels" . | nindent 4 }}
data:
  ca.pem: {{ .Values.caBundle | quote }}
{{- end }}
