{{- $node := .Values.node }}
{{- $name := include "mica.name" . }}
{{- $pluginDir := printf "%s/plugins/%s" $node.kubeletDir (include "mica.driver" .) }}
{{- /* Idle nodes would change to the new store while the others keep the old one. */}}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (printf "%s-config" $name) }}
{{- $store := dig "metadata" "annotations" "store" .Values.store.url $installed }}
{{- if and .Values.store.url (ne $store .Values.store.url) }}
{{- fail (printf "This release uses the store %s. To change store.url, stop every pod that has a volume, and uninstall first." $store) }}
{{- end }}
{{- $hostIP := ternary "[$(HOST_IP)]" "$(HOST_IP)" $node.ipv6 -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "mica.metadata" (list . "node") | nindent 2 }}
  annotations: {{ toJson $node.serviceAccountAnnotations }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "mica.metadata" (list . "config") | nindent 2 }}
  annotations:
    store: {{ quote .Values.store.url }}
data:
  config.toml: {{ include "mica.config" . | b64enc }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "mica.metadata" (list . "node") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "mica.selector" (list . "node") | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {{ merge (include "mica.labels" (list . "node") | fromYaml) $node.podLabels | toJson }}
      annotations:
        checksum/config: {{ include "mica.config" . | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: mica
    spec:
      {{- include "mica.pod" . | nindent 6 }}
      serviceAccountName: {{ $name }}-node
      priorityClassName: {{ $node.priorityClassName | quote }}
      tolerations: {{ toJson $node.tolerations }}
      # The daemon outlives the pod, so it cannot use namespaces that end with the pod.
      hostPID: true
      hostNetwork: true
      dnsPolicy: {{ $node.dnsPolicy }}
      containers:
        - name: mica
          {{- include "mica.image" . | nindent 10 }}
          args:
            - service
            - supervise
            {{- if .Values.store.create }}
            - --init-store
            {{- end }}
            - --
            - mica
            - csi
            - --no-start
            - --endpoint=unix:///csi/csi.sock
          env:
            {{- include "mica.env" . | nindent 12 }}
            - {name: MICA_CONFIG, value: /etc/mica/config.toml}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - {name: MICA_PEER_LISTEN, value: "{{ $hostIP }}:{{ int $node.peerPort }}"}
            - {name: MICA_METRICS, value: "{{ $hostIP }}:{{ int $node.metricsPort }}"}
            # It is empty unless Kubernetes copies the node's zone to its pods.
            - name: MICA_ZONE
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}}
            {{- range $node.env }}
            - {{ toJson . }}
            {{- end }}
          {{- with .Values.credentials.existingSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: peers, containerPort: {{ int $node.peerPort }}}
            - {name: metrics, containerPort: {{ int $node.metricsPort }}}
          {{- include "mica.probes" (dict "host" "127.0.0.1" "port" (int $node.healthPort) "path" "/healthz") | nindent 10 }}
          resources: {{ toJson $node.resources }}
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: state, mountPath: {{ quote $node.stateDir }}}
            - {name: kubelet, mountPath: {{ quote $node.kubeletDir }}, mountPropagation: Bidirectional}
            - {name: plugin, mountPath: /csi}
            - {name: dev, mountPath: /dev}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            - {name: config, mountPath: /etc/mica, readOnly: true}
            {{- if .Values.credentials.existingSecret }}
            - {name: credentials, mountPath: /etc/mica-credentials, readOnly: true}
            {{- end }}
            {{- range $node.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
        - {{- include "mica.sidecar" (list . "registrar") | nindent 10 }}
          args:
            - --csi-address=/csi/csi.sock
            - {{ printf "--kubelet-registration-path=%s/csi.sock" $pluginDir | quote }}
            - --timeout=30s
          volumeMounts:
            - {name: plugin, mountPath: /csi}
            - {name: registration, mountPath: /registration}
        - {{- include "mica.sidecar" (list . "livenessprobe") | nindent 10 }}
          args:
            - --csi-address=/csi/csi.sock
            - --http-endpoint=127.0.0.1:{{ int $node.healthPort }}
            - --probe-timeout=10s
          volumeMounts:
            - {name: plugin, mountPath: /csi}
      volumes:
        - name: state
          hostPath: {path: {{ quote $node.stateDir }}, type: DirectoryOrCreate}
        - name: kubelet
          hostPath: {path: {{ quote $node.kubeletDir }}, type: Directory}
        - name: plugin
          hostPath: {path: {{ quote $pluginDir }}, type: DirectoryOrCreate}
        - name: registration
          hostPath: {path: {{ printf "%s/plugins_registry" $node.kubeletDir | quote }}, type: Directory}
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: modules
          hostPath: {path: /lib/modules}
        # This is a tmpfs, so its files stay for the daemon when the pod is deleted.
        - name: config
          projected:
            defaultMode: 256
            sources:
              - secret: {name: {{ $name }}-config}
              {{- with .Values.store.keySecret }}
              - secret: {name: {{ quote . }}, items: [{key: key, path: key}]}
              {{- end }}
              {{- if .Values.credentials.roleArn }}
              - serviceAccountToken: {path: token, audience: {{ quote .Values.credentials.audience }}, expirationSeconds: 86400}
              {{- end }}
        {{- with .Values.credentials.existingSecret }}
        - name: credentials
          secret: {secretName: {{ quote . }}, defaultMode: 256}
        {{- end }}
        {{- range $node.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
