# docs/reference/chart.md describes every value.

image:
  # Required. Build the image with scripts/build-image, and push it to your registry.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

store:
  # Required: s3://bucket/prefix, gs://bucket/prefix or az://container/prefix.
  url: ""
  create: true
  endpoint: ""
  region: ""
  # A Secret whose entry `key` is the key file of an encrypted store.
  keySecret: ""

credentials:
  # A Secret whose entries are variables such as AWS_ACCESS_KEY_ID.
  existingSecret: ""
  accessKeyId: ""
  secretAccessKey: ""
  # An AWS role, which the nodes assume with their service account's token.
  roleArn: ""
  audience: sts.amazonaws.com

# Further keys of mica's config file, such as cache-size.
config: {}

node:
  # The logs and the cache. It must be on the SSD, and survive a reboot.
  stateDir: /var/lib/mica
  kubeletDir: /var/lib/kubelet
  # These three are ports of the host.
  peerPort: 7420
  metricsPort: 9464
  healthPort: 9829
  # Whether the nodes' primary addresses are IPv6.
  ipv6: false
  # Use ClusterFirstWithHostNet if the bucket is a Service of this cluster.
  dnsPolicy: Default
  # It also applies to the controller and the jobs, which use the daemon of their node.
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  serviceAccountAnnotations: {}
  podLabels: {}
  env: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 50m, memory: 192Mi}

controller:
  replicas: 2
  # They also apply to the jobs.
  tolerations: []
  priorityClassName: system-cluster-critical
  # Further sidecars. The driver's socket is csi.sock in the volume `plugin`.
  extraContainers: []
  extraVolumes: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}

sidecars:
  images:
    provisioner: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
    attacher: registry.k8s.io/sig-storage/csi-attacher:v4.12.0
    resizer: registry.k8s.io/sig-storage/csi-resizer:v2.2.1
    snapshotter: registry.k8s.io/sig-storage/csi-snapshotter:v8.6.0
    registrar: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.17.0
    livenessprobe: registry.k8s.io/sig-storage/livenessprobe:v2.19.0
  # How long the controller's sidecars wait for a call. A snapshot uploads what is unsaved.
  timeout: 5m
  resources:
    requests: {cpu: 10m, memory: 32Mi}

# Each key is the name of a StorageClass. Set one to null to leave it out.
storageClasses:
  mica:
    parameters: {}
  mica-mirrored:
    parameters:
      mirror: "true"

# It is made only if the cluster has the VolumeSnapshot API.
snapshotClass:
  name: mica
  deletionPolicy: Delete

gc:
  enabled: true
  schedule: "17 3 * * *"
  args: []

verify:
  enabled: true
  schedule: "47 4 * * 0"
  args: []

# It is made only if the cluster has the Prometheus operator's API.
podMonitor:
  enabled: true
  labels: {}
