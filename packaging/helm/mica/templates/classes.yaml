{{- range $name, $class := .Values.storageClasses }}
{{- if not (kindIs "invalid" $class) }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote $name }}
  labels: {{- include "mica.labels" (list $ "class") | nindent 4 }}
  {{- if $class.default }}
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
  {{- end }}
provisioner: {{ include "mica.driver" $ }}
allowVolumeExpansion: true
reclaimPolicy: {{ $class.reclaimPolicy | default "Delete" }}
{{- with $class.mountOptions }}
mountOptions: {{ toJson . }}
{{- end }}
{{- with $class.parameters }}
parameters:
  {{- range $key, $value := . }}
  {{ toJson $key }}: {{ include "mica.text" $value | toJson }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if and .Values.snapshotClass.name (include "mica.hasSnapshots" .) }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ quote .Values.snapshotClass.name }}
  labels: {{- include "mica.labels" (list . "class") | nindent 4 }}
driver: {{ include "mica.driver" . }}
deletionPolicy: {{ .Values.snapshotClass.deletionPolicy }}
{{- end }}
