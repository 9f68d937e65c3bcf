apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.driverName }}
  labels: {{- include "weightfs.labels" . | nindent 4 }}
spec:
  attachRequired: false
  # This is also how the driver tells an inline volume from a persistent one.
  podInfoOnMount: true
  # Files are readable by every user, and a recursive chown would list the whole bucket.
  fsGroupPolicy: None
  requiresRepublish: true
  volumeLifecycleModes: [Persistent, Ephemeral]
  {{- /* An upgrade with --reuse-values leaves podIdentity unset. */}}
  {{- $podIdentity := (.Values.podIdentity).enabled }}
  {{- if or .Values.webIdentity.enabled $podIdentity }}
  tokenRequests:
    {{- if .Values.webIdentity.enabled }}
    - audience: {{ .Values.webIdentity.audience | quote }}
      expirationSeconds: {{ .Values.webIdentity.expirationSeconds | int }}
    {{- end }}
    {{- if $podIdentity }}
    - audience: pods.eks.amazonaws.com
      expirationSeconds: {{ .Values.webIdentity.expirationSeconds | int }}
    {{- end }}
  {{- end }}
