"""What pods can be given. The decision fills these types in, and the kubelet and HAMi are served them."""
