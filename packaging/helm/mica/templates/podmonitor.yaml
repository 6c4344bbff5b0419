{{- if and .Values.podMonitor.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "mica.name" . }}-node
  namespace: {{ quote .Release.Namespace }}
  labels: {{ merge (include "mica.labels" (list . "node") | fromYaml) .Values.podMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "mica.selector" (list . "node") | nindent 6 }}
  # The job is then called mica.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
{{- end }}
