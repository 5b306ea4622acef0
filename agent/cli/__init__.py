"""The command line. Only this package prints reports and chooses the exit status."""
