{{- define "weightfs.labels" -}}
app.kubernetes.io/name: weightfs
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "weightfs.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "weightfs.network" -}}
hostNetwork: {{ .Values.hostNetwork }}
dnsPolicy: {{ .Values.hostNetwork | ternary "ClusterFirstWithHostNet" "ClusterFirst" }}
{{- end }}

{{/* The driver and the keeper must run on the same nodes. */}}
{{- define "weightfs.placement" -}}
# The last holder of a connection waits up to 50 s for the other pod.
terminationGracePeriodSeconds: 60
{{ include "weightfs.network" . }}
priorityClassName: {{ .Values.priorityClassName | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
affinity: {{ toJson .Values.affinity }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "weightfs.readsServiceAccounts" -}}
{{ and .Values.webIdentity.enabled .Values.webIdentity.readServiceAccounts }}
{{- end }}

{{/* The fleet's defaults are here, because an upgrade with --reuse-values does not read a newer values.yaml. */}}
{{- define "weightfs.fleet" -}}
{{- $endpoints := list "https://s3.amazonaws.com" "https://s3.*.amazonaws.com" "https://*.s3.*.amazonaws.com" "https://storage.googleapis.com" "https://*.blob.core.windows.net" "https://huggingface.co" "https://*.hf.co" }}
{{- $resources := dict "requests" (dict "cpu" "100m" "memory" "128Mi") }}
{{- $defaults := dict "port" 7480 "image" "nginx:1.28-alpine" "cacheSize" "20Gi" "endpoints" $endpoints "resources" $resources }}
{{- range $name, $value := .Values.fleet }}
{{- if $value }}
{{- $_ := set $defaults $name $value }}
{{- end }}
{{- end }}
{{- toYaml $defaults }}
{{- end }}

{{- define "weightfs.fleetSecret" -}}
{{ .Values.fleet.tlsSecret | default (print .Release.Name "-fleet") | quote }}
{{- end }}

{{- define "weightfs.memberContainer" -}}
resources: {{ (include "weightfs.fleet" . | fromYaml).resources | toJson }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: chunks, mountPath: /var/cache/fleet}
  - {name: fleet-tls, mountPath: /etc/weightfs-fleet, readOnly: true}
  {{- if .Values.caBundle }}
  - {name: ca, mountPath: /etc/weightfs, readOnly: true}
  {{- end }}
{{- end }}
