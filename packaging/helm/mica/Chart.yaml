apiVersion: v2
name: mica
description: Persistent volumes that are stored in S3 and served from a local SSD
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.31.0-0"
