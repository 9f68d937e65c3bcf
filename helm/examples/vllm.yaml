# vLLM on a persistent volume, with the role of the pod's service account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vllm
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/read-models
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: llama
spec:
  # Kubernetes requires a capacity. Nothing uses it.
  capacity: {storage: 1Ti}
  accessModes: [ReadOnlyMany]
  mountOptions: [prefix llama/, prefetch model]
  csi:
    driver: csi.weightfs.io
    volumeHandle: llama
    volumeAttributes: {bucketName: models, authenticationSource: pod, warm: "true"}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llama
spec:
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  volumeName: llama
  resources: {requests: {storage: 1Ti}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector: {matchLabels: {app: vllm}}
  template:
    metadata: {labels: {app: vllm}}
    spec:
      serviceAccountName: vllm
      containers:
        - name: vllm
          image: vllm/vllm-openai
          command: [vllm, serve, /model, --served-model-name=llama]
          ports: [{containerPort: 8000}]
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts:
            - {name: model, mountPath: /model}
      volumes:
        - name: model
          persistentVolumeClaim: {claimName: llama, readOnly: true}
