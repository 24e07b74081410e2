"""The warm-up: what to send, how to send it, and how to verify that it worked."""
