# Generated from packaging/chart by `make manifests`.
---
# RBAC cannot confine a service account to one Node, but a pod's token names the Node that it runs on.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: accelnode
  labels:
    app.kubernetes.io/name: accelnode
    app.kubernetes.io/part-of: accelnode
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes, nodes/status, pods]
        operations: [UPDATE]
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:accelnode:accelnode'
  variables:
    - name: own
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: subject
      expression: "dyn(request.operation == 'CREATE' ? object : oldObject)"
    - name: home
      expression: >-
        request.resource.resource == 'nodes' ? request.name : string(variables.subject.spec.?nodeName.orValue(''))
  validations:
    - expression: variables.own != ''
      message: the token names no node; an accelnode agent must use its pod's own
      reason: Forbidden
    - expression: variables.own == '' || variables.home == variables.own
      messageExpression: "'the accelnode agent on ' + variables.own + ' may change only what belongs to that node'"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: accelnode
  labels:
    app.kubernetes.io/name: accelnode
    app.kubernetes.io/part-of: accelnode
spec:
  policyName: accelnode
  validationActions: [Deny]
