{{- define "weightfs.labels" -}}
app.kubernetes.io/name: weightfs
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "weightfs.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The driver and the keeper must run on the same nodes. */}}
{{- define "weightfs.placement" -}}
# The last holder of a connection waits up to 50 s for the other pod.
terminationGracePeriodSeconds: 60
hostNetwork: {{ .Values.hostNetwork }}
dnsPolicy: {{ .Values.hostNetwork | ternary "ClusterFirstWithHostNet" "ClusterFirst" }}
priorityClassName: {{ .Values.priorityClassName | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
affinity: {{ toJson .Values.affinity }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "weightfs.readsServiceAccounts" -}}
{{ and .Values.webIdentity.enabled .Values.webIdentity.readServiceAccounts }}
{{- end }}
