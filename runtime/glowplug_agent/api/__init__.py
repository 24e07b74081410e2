"""What the agent shares with the operator and the command line."""
