apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
enableServer: false
makeIPTablesUtilChains: false
resolvConf: ""
nodeStatusUpdateFrequency: 4s
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 50Mi}
registerWithTaints:
  - {key: accelnode.io/starting, effect: NoSchedule}
featureGates: {ResourceHealthStatus: true}
