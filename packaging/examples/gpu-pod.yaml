# One NVIDIA GPU. The driver's libraries and nvidia-smi come from the host, so any image with glibc will do.
apiVersion: v1
kind: Pod
metadata:
  name: gpu
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: debian:13-slim
      command: [nvidia-smi]
      resources:
        limits:
          nvidia.com/gpu: 1
