# Generated from packaging/chart by `make manifests`.
# accelnode on every Linux node. Build the image from packaging/Containerfile and name it below.
# From Kubernetes 1.30, also apply packaging/admission-policy.yaml.
apiVersion: v1
kind: Namespace
metadata:
  name: accelnode
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: accelnode
  namespace: "accelnode"
  labels:
    app.kubernetes.io/name: accelnode
    app.kubernetes.io/part-of: accelnode
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: accelnode
  namespace: "accelnode"
  labels:
    app.kubernetes.io/name: accelnode
    app.kubernetes.io/part-of: accelnode
# See docs/configuration.md.
data:
  config.yaml: |
    maintenance:
      leaseNamespace: accelnode
---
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: accelnode
  labels:
    app.kubernetes.io/name: accelnode
    app.kubernetes.io/part-of: accelnode
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # For PodUsageMonitor.
  - apiGroups: [accelnode.io]
    resources: [podusagemonitors]
    verbs: [list, watch]
  - apiGroups: [accelnode.io]
    resources: [podusagemonitors/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # For reloading a driver, and for changing a MIG layout.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: accelnode
  labels:
    app.kubernetes.io/name: accelnode
    app.kubernetes.io/part-of: accelnode
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: accelnode}
subjects:
  - {kind: ServiceAccount, name: accelnode, namespace: "accelnode"}
---
# Leases limit how many nodes reload at once.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: accelnode
  namespace: "accelnode"
  labels:
    app.kubernetes.io/name: accelnode
    app.kubernetes.io/part-of: accelnode
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: accelnode
  namespace: "accelnode"
  labels:
    app.kubernetes.io/name: accelnode
    app.kubernetes.io/part-of: accelnode
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: accelnode}
subjects:
  - {kind: ServiceAccount, name: accelnode, namespace: "accelnode"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: accelnode
  namespace: "accelnode"
  labels:
    app.kubernetes.io/name: accelnode
    app.kubernetes.io/part-of: accelnode
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: accelnode
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # When two plugins of one resource overlap, the kubelet drops both.
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: accelnode
    spec:
      serviceAccountName: accelnode
      # Kernel events reach only the host's network namespace, and nothing here should wait for a CNI.
      hostNetwork: true
      priorityClassName: "system-node-critical"
      hostPID: true
      terminationGracePeriodSeconds: 40
      # Never select on a wait flag here: this pod is what clears it.
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: accelnode
          image: "accelnode:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [run, --require-live]
          env:
            - name: ACCELNODE_HOST_ROOT
              value: /host
            - name: ACCELNODE_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # For Prometheus on another host, use ":9412".
            - name: ACCELNODE_LISTEN
              value: 127.0.0.1:9412
          ports:
            - {name: metrics, containerPort: 9412}
          securityContext:
            privileged: true
          resources:
            requests:
              cpu: 10m
              memory: 128Mi
          startupProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /healthz}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /readyz}
            periodSeconds: 10
            timeoutSeconds: 10
          volumeMounts:
            # Driver containers mount their roots after this pod has started.
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/accelnode}
            - {name: run, mountPath: /run/accelnode}
            - {name: config, mountPath: /etc/accelnode, readOnly: true}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: state
          hostPath: {path: /var/lib/accelnode, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/accelnode, type: DirectoryOrCreate}
        - name: config
          projected:
            sources:
              - configMap:
                  name: accelnode
