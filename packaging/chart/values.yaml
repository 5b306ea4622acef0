# docs/helm.md describes each value.

image:
  repository: accelnode
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
# Replaces the registry of every image: the agent's, HAMi's and the drivers'.
registry: ""
imagePullSecrets: []

# Never select on a wait flag here: the agent is what clears it.
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
runtimeClassName: ""
podLabels: {}
podAnnotations: {}
maxUnavailable: 10%
# No memory limit: modprobe, and what a driver allocates while loading, are charged to the agent's pod.
resources:
  requests:
    cpu: 10m
    memory: 128Mi

# The agent's configuration file: see docs/configuration.md. Permissions follow what it switches on.
# In rdma.pools and rdma.sriov, quote an id that starts with 0x, as in vendors: ["0x15b3"]: Helm reads it as a number.
config: {}
# A ConfigMap whose config.yaml the agent reads instead.
existingConfigMap: ""
# Vendor profiles, by file name without ".yaml".
profiles: {}

# A counters file, as dcgm-exporter and MOFFETT's DCSM exporter take it.
counters:
  inline: ""
  existingConfigMap: ""
  key: counters.csv

# The config.json of k8s-rdma-shared-dev-plugin.
rdmaSharedConfig:
  inline: ""
  existingConfigMap: ""
  key: config.json

# MIG layouts, as nvidia-mig-parted takes them. They are used where config.vendors.<name>.migLayouts is set.
migConfig:
  inline: ""
  existingConfigMap: ""
  key: config.yaml

# By vendor, an existing ConfigMap with named configurations of its own device plugin, in the release's namespace.
pluginConfigMaps: {}

metrics:
  port: 9412
  # With either of these the agent listens on the node's address. Otherwise it keeps to loopback.
  service:
    enabled: false
    annotations: {}
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}

# For allocation.mode "hami": where libvgpu.so comes from. Use the image of HAMi's scheduler.
hami:
  image: docker.io/projecthami/hami:v2.10.0
  library: /k8s-vgpu/lib/nvidia/libvgpu.so*

dra:
  keepPermissions: false  # true: while leaving allocation.mode "dra", until the last claim has ended
  # In "dra" mode, serve pods that ask for a resource such as nvidia.com/gpu. It needs the feature gate DRAExtendedResource.
  extendedResources:
    enabled: true
    # Resource names that the chart cannot know, such as nvidia.com/mig-1g.10gb or your own profile's.
    names: []

# A driver with an image runs on the nodes that have the card and no driver of their own.
# `make manifests` writes these defaults from each vendor's chart.yaml.
drivers:
  mellanox:
    image: ""
    readyCheck: test -e /run/mellanox/drivers/.driver-ready
    hostPaths:
      - {path: /run/mellanox/drivers, type: DirectoryOrCreate, mountPropagation: Bidirectional}
      - {path: /etc/network}
      - {path: /etc, mountPath: /host/etc}
      - {path: /usr, mountPath: /host/usr}
      - {path: /lib/udev, mountPath: /host/lib/udev}
      - {path: /lib/modules, mountPath: /host/lib/modules}
  moffett:
    # MOFFETT does not publish its image's layout, so an image needs `root` too: see examples/moffett.yaml.
    image: ""
  nvidia:
    image: ""
    command: [nvidia-driver, init]
    # Where OFED's headers come from, for peer memory: container, host or none.
    # auto is container if OFED runs in one, and otherwise host.
    ofed: auto
    readyCheck: test -d /run/nvidia/driver/usr && nvidia-smi
    readyFile: /run/nvidia/validations/.driver-ctr-ready
    hostPaths:
      - {path: /run/nvidia, type: DirectoryOrCreate, mountPropagation: Bidirectional}
      - {path: /run/nvidia/driver/lib/firmware, type: DirectoryOrCreate, mountPath: /lib/firmware}
      - {path: /run/nvidia-fabricmanager, type: DirectoryOrCreate}
      - {path: /run/mellanox/drivers, type: DirectoryOrCreate, mountPropagation: HostToContainer}
      - {path: /etc/os-release, mountPath: /host-etc/os-release, readOnly: true}
      - {path: /sys/module/firmware_class/parameters/path}
      - {path: /var/log}
      - {path: /dev/log}

# For pods that name a vendor's runtime.
runtimeClass:
  create: false
  name: nvidia
  handler: nvidia

# Confines each agent to its own Node. It takes effect from Kubernetes 1.30.
admissionPolicy:
  enabled: true

crds:
  install: true
  keep: false  # true: uninstalling leaves the CRD and the users' PodUsageMonitors

# What `helm uninstall` runs once the agents are gone.
cleanup:
  enabled: true
  timeoutSeconds: 240  # inside helm's own --timeout
  selector: ""  # of Nodes; by default, nodeSelector
