"""What a host and its own workers say to each other. Nothing here does any I/O."""
