"""What people and their programs read: the JSON of the commands and of /status, and the log."""
