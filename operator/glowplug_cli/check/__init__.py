"""`glowplug check`: tells from outside whether a vLLM server is warm."""
