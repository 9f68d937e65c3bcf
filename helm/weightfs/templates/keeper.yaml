apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-keeper
  labels: {{- include "weightfs.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "weightfs.labels" . | nindent 6 }}
      app.kubernetes.io/component: keeper
  updateStrategy:
    # The new keeper takes the connections from the old one before that ends, so the driver may be away meanwhile.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 10%}
  minReadySeconds: 2
  template:
    metadata:
      labels: {{- include "weightfs.labels" . | nindent 8 }}
        app.kubernetes.io/component: keeper
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "weightfs.placement" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: keeper
          {{- include "weightfs.image" . | nindent 10 }}
          args: [csi, --keeper, --log-format={{ .Values.log.format }}]
          resources: {{ toJson .Values.keeper.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            # Under SELinux, an ordinary container may neither use a host directory nor receive the FUSE device.
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: run, mountPath: /run/weightfs}
      volumes:
        - {name: run, hostPath: {path: {{ .Values.runDirectory | quote }}, type: DirectoryOrCreate}}
