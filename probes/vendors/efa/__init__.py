"""AWS's Elastic Fabric Adapters."""
