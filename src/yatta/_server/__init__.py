"""`yatta serve`: a supervisor that holds the sockets, and members that each run the app."""
