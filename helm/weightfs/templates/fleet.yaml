{{- if (.Values.fleet).enabled }}
{{- $fleet := include "weightfs.fleet" . | fromYaml }}
{{- $name := print .Release.Name "-fleet" }}
{{- if not $fleet.tlsSecret }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $data }}
{{- $authority := genCA "weightfs-fleet-authority" 3650 }}
{{- $own := genSignedCert "weightfs-fleet" nil (list "weightfs-fleet") 3650 $authority }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "weightfs.labels" . | nindent 4 }}
type: kubernetes.io/tls
data: {{ toJson $data }}
---
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "weightfs.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "weightfs.labels" . | nindent 4 }}
    app.kubernetes.io/component: fleet
  ports:
    - {name: fleet, port: {{ $fleet.port }}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "weightfs.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "weightfs.labels" . | nindent 6 }}
      app.kubernetes.io/component: fleet
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "weightfs.labels" . | nindent 14 }}
              app.kubernetes.io/component: driver
      ports:
        - {port: {{ $fleet.port }}}
---
apiVersion: apps/v1
kind: {{ if $fleet.replicas }}Deployment{{ else }}DaemonSet{{ end }}
metadata:
  name: {{ $name }}
  labels: {{- include "weightfs.labels" . | nindent 4 }}
spec:
  {{- if $fleet.replicas }}
  replicas: {{ $fleet.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  {{- else }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  {{- end }}
  selector:
    matchLabels: {{- include "weightfs.labels" . | nindent 6 }}
      app.kubernetes.io/component: fleet
  template:
    metadata:
      labels: {{- include "weightfs.labels" . | nindent 8 }}
        app.kubernetes.io/component: fleet
      annotations: {{ merge (dict "checksum/ca" (sha256sum .Values.caBundle)) .Values.podAnnotations | toJson }}
    spec:
      {{- include "weightfs.network" . | nindent 6 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ $fleet.nodeSelector | default .Values.nodeSelector | toJson }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- if $fleet.replicas }}
      # Members on one node would share its link.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "weightfs.labels" . | nindent 14 }}
              app.kubernetes.io/component: fleet
      {{- end }}
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 101
        runAsGroup: 101
        fsGroup: 101
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: config
          {{- include "weightfs.image" . | nindent 10 }}
          args:
            - fleet
            - config
            - --listen=[$(POD_IP)]:{{ $fleet.port }}
            - --tls=/etc/weightfs-fleet
            - --cache=/var/cache/fleet
            - --output=/var/cache/fleet/nginx.conf
            - {{ printf "--max-cache-size=%s" $fleet.cacheSize | quote }}
            {{- range append $fleet.endpoints .Values.endpointUrl | compact }}
            - {{ print "--endpoint-url=" . | quote }}
            {{- end }}
            {{- if .Values.caBundle }}
            - --ca-bundle=/etc/weightfs/ca.pem
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          {{- include "weightfs.memberContainer" . | nindent 10 }}
      containers:
        - name: nginx
          image: {{ $fleet.image | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [nginx, -e, stderr, -c, /var/cache/fleet/nginx.conf]
          ports:
            - {name: fleet, containerPort: {{ $fleet.port }}}
          readinessProbe:
            tcpSocket: {port: fleet}
            periodSeconds: 5
          {{- include "weightfs.memberContainer" . | nindent 10 }}
      volumes:
        # A new pod starts empty, so deleting a member's pod cures damage to its files.
        - {name: chunks, emptyDir: {}}
        - {name: fleet-tls, secret: {secretName: {{ include "weightfs.fleetSecret" . }}, defaultMode: 0440}}
        {{- if .Values.caBundle }}
        - {name: ca, configMap: {name: {{ .Release.Name }}-ca}}
        {{- end }}
{{- end }}
