# Cluster API deletes the Machine of a node whose hardware has had a fault for ten minutes, and makes another.
# Apply it to the management cluster, in the namespace of the Cluster.
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata:
  name: accelerator-fault
spec:
  clusterName: my-cluster
  selector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: my-gpu-workers
  checks:
    # Unless this is 0, the check also replaces a Machine that takes over ten minutes to join.
    nodeStartupTimeoutSeconds: 0
    unhealthyNodeConditions:
      # Never AcceleratorsReady, which is False in every start and reload.
      - {type: AcceleratorFault, status: "True", timeoutSeconds: 600}
  remediation:
    triggerIf:
      # Many faults at once have a common cause, such as a new driver, which new machines would share.
      unhealthyLessThanOrEqualTo: 10%
