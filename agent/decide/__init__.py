"""Facts, configuration and memory in; node state and actions out. Nothing here touches the world."""
