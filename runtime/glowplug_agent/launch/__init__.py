"""Starts the agent, as a sidecar or with vLLM as its child process."""

from glowplug_plugin import moved

moved.forward(__name__)
