nodeName: lab
kubeconfig: /etc/kubernetes/accelnode.conf
cluster:
  startupTaint: accelnode.io/starting
labels:
  graceSeconds: 30
metrics:
  timeoutSeconds: 20
allocation:
  takeOverAfterSeconds: 5
vendors:
  nvidia:
    moduleParameters:
      nvidia: {NVreg_EnableStreamMemOPs: 1}
