# medik8s reboots a node whose hardware has had a fault for ten minutes.
# A reboot does not fix the reason ReplacementRequired: such a node keeps the condition until it is repaired.
apiVersion: remediation.medik8s.io/v1alpha1
kind: NodeHealthCheck
metadata:
  name: accelerator-fault
spec:
  selector:
    matchExpressions:
      - {key: accelnode.io/wait, operator: Exists}
      - {key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}
  unhealthyConditions:
    # Never AcceleratorsReady, which is False in every start and reload.
    - {type: AcceleratorFault, status: "True", duration: 10m}
  # Many faults at once have a common cause, such as a new driver, which a reboot would not fix.
  minHealthy: 90%
  remediationTemplate:
    apiVersion: self-node-remediation.medik8s.io/v1alpha1
    kind: SelfNodeRemediationTemplate
    name: self-node-remediation-automatic-strategy-template
    namespace: operators  # where Self Node Remediation is installed
