"""Makes, watches and kills workers. `interface` is all that the runtime knows of it."""
