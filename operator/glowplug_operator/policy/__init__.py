"""The operator's decisions, as pure functions: facts in, a value out, with no I/O and no clock."""
