"""The loop that ties the rest together: observe, decide, publish, act."""
