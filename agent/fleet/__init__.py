"""What agents say on their Nodes, and the views of a fleet that follow. Pure, and runs on any system."""
