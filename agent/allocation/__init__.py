"""What pods can be given. The decision builds these types, which are then served to the kubelet and HAMi."""
