"""`kubectl accelnode`. It runs on an operator's own machine, so it imports nothing that reads a host."""
