# A job that loads a model from an inline volume, with keys from the Secret "s3".
apiVersion: batch/v1
kind: Job
metadata:
  name: generate
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: generate
          image: huggingface/transformers-pytorch-gpu
          command:
            - python3
            - -c
            - from transformers import pipeline; print(pipeline("text-generation", "/model")("Hello"))
          volumeMounts:
            - {name: model, mountPath: /model}
      volumes:
        - name: model
          csi:
            driver: csi.weightfs.io
            volumeAttributes: {bucketName: models, prefix: gpt2, warm: "true"}
            nodePublishSecretRef: {name: s3}
