{{- /* GC exits with 4 if another node is collecting, which is no failure. */}}
{{- $scripts := dict "gc" `mica gc "$@" || test $? = 4` "verify" `exec mica verify "$@"` }}
{{- range $name, $script := $scripts }}
{{- $job := get $.Values $name }}
{{- if $job.enabled }}
---
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "mica.metadata" (list $ $name) | nindent 2 }}
spec:
  schedule: {{ quote $job.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels: {{- include "mica.labels" (list $ $name) | nindent 12 }}
        spec:
          {{- include "mica.pod" $ | nindent 10 }}
          tolerations: {{ toJson $.Values.controller.tolerations }}
          automountServiceAccountToken: false
          restartPolicy: Never
          containers:
            - name: mica
              {{- include "mica.image" $ | nindent 14 }}
              command: [sh, -c, {{ toJson $script }}, {{ $name }}]
              args: {{ toJson $job.args }}
              env: {{- include "mica.env" $ | nindent 16 }}
              resources: {{ toJson $.Values.controller.resources }}
              {{- include "mica.unprivileged" $ | nindent 14 }}
              terminationMessagePolicy: FallbackToLogsOnError
              volumeMounts:
                - {name: state, mountPath: {{ quote $.Values.node.stateDir }}, readOnly: true}
          volumes: {{- include "mica.stateVolume" $ | nindent 12 }}
{{- end }}
{{- end }}
