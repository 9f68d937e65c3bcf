# Fills each node's cache with a model before any pod needs it. Publishing the volume does the work.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: warm-llama
spec:
  selector: {matchLabels: {app: warm-llama}}
  template:
    metadata: {labels: {app: warm-llama}}
    spec:
      tolerations: [{operator: Exists}]
      containers:
        - name: wait
          image: busybox
          command: [sleep, infinity]
          volumeMounts:
            - {name: model, mountPath: /model}
      volumes:
        - name: model
          csi:
            driver: csi.weightfs.io
            volumeAttributes: {bucketName: models, prefix: llama, warm: "true"}
            nodePublishSecretRef: {name: s3}
