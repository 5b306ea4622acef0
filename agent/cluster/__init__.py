"""This Node on the API server. This is the only package that imports the Kubernetes client."""
