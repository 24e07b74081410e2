"""The pod's phase, and what happens after the warm-up: repairs, draining and hang detection."""
