"""What a person asks for and the loop never does by itself: reloading a driver, and leaving."""
