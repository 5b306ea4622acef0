apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podusagemonitors.accelnode.io
spec:
  group: accelnode.io
  scope: Namespaced
  names:
    kind: PodUsageMonitor
    plural: podusagemonitors
    singular: podusagemonitor
    shortNames: [pm]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Reason, type: string, jsonPath: .status.reason}
        - {name: Node, type: string, jsonPath: .status.node}
        - {name: Log, type: string, jsonPath: .status.logPath}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Records what the pod of the same name uses, in a file on that pod's node.
          type: object
          properties:
            spec:
              type: object
              default: {}
              properties:
                speed:
                  description: Seconds between samples.
                  type: integer
                  default: 30
                  minimum: 1
                  maximum: 86400
                logdir:
                  description: A folder inside this namespace's folder of usage logs.
                  type: string
                  maxLength: 512
            status:
              type: object
              default: {}
              properties:
                phase:
                  type: string
                  enum: [Pending, Running, Completed, Failed]
                  default: Pending
                reason: {type: string}
                message: {type: string}
                node: {type: string}
                logPath: {type: string}
                podUID: {type: string}
