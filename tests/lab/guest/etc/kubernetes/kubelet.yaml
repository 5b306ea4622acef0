apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
# For `kubectl exec` and `logs`. Only the lab's own network namespace reaches it.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
makeIPTablesUtilChains: false
resolvConf: ""
nodeStatusUpdateFrequency: 4s
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 50Mi}
registerWithTaints:
  - {key: accelnode.io/starting, effect: NoSchedule}
featureGates: {ResourceHealthStatus: true, DRAExtendedResource: true}
