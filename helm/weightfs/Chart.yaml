apiVersion: v2
name: weightfs
description: A CSI driver that mounts buckets and the Hugging Face Hub as fast model directories
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
