{{- $sidecars := dict "provisioner" (list) "attacher" (list) "resizer" (list "--handle-volume-inuse-error=false") }}
{{- if include "mica.hasSnapshots" . }}
{{- $hasGroups := .Capabilities.APIVersions.Has "groupsnapshot.storage.k8s.io/v1" }}
{{- $_ := set $sidecars "snapshotter" (ternary (list "--feature-gates=CSIVolumeGroupSnapshot=true") (list) $hasGroups) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "mica.metadata" (list . "controller") | nindent 2 }}
spec:
  replicas: {{ int .Values.controller.replicas }}
  selector:
    matchLabels: {{- include "mica.selector" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "mica.labels" (list . "controller") | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: mica
    spec:
      {{- include "mica.pod" . | nindent 6 }}
      serviceAccountName: {{ include "mica.name" . }}-controller
      priorityClassName: {{ .Values.controller.priorityClassName | quote }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      # A failover needs a controller that was not on the lost node.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "mica.selector" (list . "controller") | nindent 20 }}
      containers:
        - name: mica
          {{- include "mica.image" . | nindent 10 }}
          args: [csi, --no-start, "--endpoint=unix:///csi/csi.sock"]
          env: {{- include "mica.env" . | nindent 12 }}
          {{- include "mica.probes" (dict "port" 9808 "path" "/healthz") | nindent 10 }}
          resources: {{ toJson .Values.controller.resources }}
          {{- include "mica.unprivileged" . | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: plugin, mountPath: /csi}
            - {name: state, mountPath: {{ quote .Values.node.stateDir }}, readOnly: true}
        {{- range $name, $args := $sidecars }}
        - {{- include "mica.sidecar" (list $ $name) | nindent 10 }}
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --timeout={{ $.Values.sidecars.timeout }}
            - --retry-interval-max=30s
            {{- range $args }}
            - {{ . }}
            {{- end }}
          volumeMounts:
            - {name: plugin, mountPath: /csi}
        {{- end }}
        - {{- include "mica.sidecar" (list . "livenessprobe") | nindent 10 }}
          args: [--csi-address=/csi/csi.sock, "--http-endpoint=:9808", --probe-timeout=10s]
          volumeMounts:
            - {name: plugin, mountPath: /csi}
        {{- range .Values.controller.extraContainers }}
        - {{ toJson . }}
        {{- end }}
      volumes:
        - name: plugin
          emptyDir: {}
        {{- range .Values.controller.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
        {{- include "mica.stateVolume" . | nindent 8 }}
