# A DaemonSet whose container never starts without the RDMA driver, not even after a power cut.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: needs-rdma
spec:
  selector:
    matchLabels: {app: needs-rdma}
  template:
    metadata:
      labels: {app: needs-rdma}
    spec:
      # This gates scheduling only. After a crash the Node keeps the last boot's flag until the agent is back.
      nodeSelector:
        accelnode.io/mellanox.wait: "false"
      # The kubelet reruns this after every reboot. It checks the host's wait files, not the Node's labels.
      initContainers:
        - name: wait-for-driver
          image: accelnode:0.1.0  # the agent's image, from your registry
          args: [wait, mellanox]  # or such as nvidia.peermem; without a name, every driver
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: ready, mountPath: /run/accelnode/ready, readOnly: true}
      containers:
        - name: main
          image: debian:13-slim
          command: [sh, -c, "ls /sys/class/infiniband; exec sleep infinity"]
      volumes:
        # Not /run/accelnode itself, which has the agent's control socket.
        - name: ready
          hostPath: {path: /run/accelnode/ready, type: DirectoryOrCreate}
