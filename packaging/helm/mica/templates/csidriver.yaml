apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ include "mica.driver" . }}
  labels: {{- include "mica.labels" (list . "driver") | nindent 4 }}
spec:
  # Kubernetes then gives a volume to a new node only once it has given up on the old one.
  attachRequired: true
  podInfoOnMount: false
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent]
