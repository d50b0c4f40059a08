"""Pictures of results, for `Result.plot` and the command line. They need no display."""
