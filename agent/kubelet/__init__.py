"""The device-plugin, DRA, pod-resources and CRI sockets. This is the only package that imports gRPC."""

import os

# gRPC's fork handlers can deadlock or abort a child, and our children only exec. gRPC reads these on import.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
