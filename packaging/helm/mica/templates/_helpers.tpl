{{- define "mica.driver" -}}
csi.mica
{{- end }}

{{/* It leaves room for a suffix within the 52 characters that a CronJob's name may have. */}}
{{- define "mica.name" -}}
{{ .Release.Name | trunc 40 | trimAll "-." }}
{{- end }}

{{/* The next three take a list of the root context and a component's name. */}}
{{- define "mica.selector" -}}
app.kubernetes.io/name: mica
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "mica.labels" -}}
{{ include "mica.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "mica.metadata" -}}
name: {{ include "mica.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "mica.labels" . | nindent 2 }}
{{- end }}

{{- define "mica.hasSnapshots" -}}
{{ if .Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1" }}true{{ end }}
{{- end }}

{{/* Helm reads every number as a float. As JSON, a whole one keeps its digits. */}}
{{- define "mica.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) }}
{{- end }}

{{/* It turns the numbers in a map, and in the maps within it, into text. */}}
{{- define "mica.numbersToText" -}}
{{- range $key, $value := . }}
{{- if kindIs "map" $value }}{{ include "mica.numbersToText" $value }}{{ end }}
{{- if kindIs "float64" $value }}{{ $_ := set $ $key (include "mica.text" $value) }}{{ end }}
{{- end }}
{{- end }}

{{- define "mica.image" -}}
{{- $repository := required "Set image.repository to where you pushed the image that scripts/build-image makes." .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (include "mica.text" (.Values.image.tag | default .Chart.AppVersion)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What every pod's spec has. */}}
{{- define "mica.pod" -}}
nodeSelector: {{ toJson .Values.node.nodeSelector }}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
enableServiceLinks: false
{{- end }}

{{/* The sockets of the daemon and of the driver belong to root. */}}
{{- define "mica.unprivileged" -}}
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The variables of a container that runs mica. */}}
{{- define "mica.env" -}}
- {name: MICA_ROOT, value: {{ .Values.node.stateDir | quote }}}
- {name: MICA_AUTOSTART, value: "false"}
{{- end }}

{{/* The state directory, in a pod that only uses the socket of its node's daemon. */}}
{{- define "mica.stateVolume" -}}
- name: state
  hostPath: {path: {{ .Values.node.stateDir | quote }}, type: Directory}
{{- end }}

{{/* It takes a list of the root context and the sidecar's name. */}}
{{- define "mica.sidecar" -}}
{{- $sidecars := (first .).Values.sidecars -}}
name: {{ last . }}
image: {{ get $sidecars.images (last .) | quote }}
resources: {{ toJson $sidecars.resources }}
{{ include "mica.unprivileged" . }}
{{- end }}

{{/* The driver's probes, which the livenessprobe sidecar answers. It takes their `httpGet`. */}}
{{- define "mica.probes" -}}
{{- /* After a power cut, the daemon checks its logs before it answers. */ -}}
startupProbe: {httpGet: {{ toJson . }}, periodSeconds: 3, timeoutSeconds: 15, failureThreshold: 200}
readinessProbe: {httpGet: {{ toJson . }}, periodSeconds: 10, timeoutSeconds: 15}
livenessProbe: {httpGet: {{ toJson . }}, periodSeconds: 30, timeoutSeconds: 15, failureThreshold: 5}
{{- end }}

{{/* mica's config file. */}}
{{- define "mica.config" -}}
{{- $store := .Values.store }}
{{- $credentials := .Values.credentials }}
{{- $config := dict "store" (required "Set store.url to the bucket, as in s3://bucket/prefix." $store.url) }}
{{- $s3 := dict }}
{{- range $key, $value := dict "endpoint" $store.endpoint "region" $store.region "access-key-id" $credentials.accessKeyId "secret-access-key" $credentials.secretAccessKey }}
{{- if $value }}{{ $_ := set $s3 $key $value }}{{ end }}
{{- end }}
{{- if ne (empty $credentials.accessKeyId) (empty $credentials.secretAccessKey) }}
{{- fail "Set both credentials.accessKeyId and credentials.secretAccessKey, or neither." }}
{{- end }}
{{- if and $credentials.accessKeyId (or $credentials.roleArn $credentials.existingSecret) }}
{{- fail "Set only one of credentials.accessKeyId, credentials.existingSecret and credentials.roleArn." }}
{{- end }}
{{- if $s3 }}{{ $_ := set $config "s3" $s3 }}{{ end }}
{{- if $store.keySecret }}{{ $_ := set $config "key-file" "/etc/mica/key" }}{{ end }}
{{- with $credentials.roleArn }}
{{- $_ := set $config "environment" (dict "AWS_ROLE_ARN" . "AWS_WEB_IDENTITY_TOKEN_FILE" "/etc/mica/token") }}
{{- end }}
{{- $config = mergeOverwrite (deepCopy .Values.config) $config }}
{{- include "mica.numbersToText" $config }}
{{- toToml $config }}
{{- end }}
