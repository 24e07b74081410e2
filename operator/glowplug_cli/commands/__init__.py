"""One module for each subcommand: its options, and the call that does the work."""
