"""Starts the agent, as a sidecar or with vLLM as its child process."""
