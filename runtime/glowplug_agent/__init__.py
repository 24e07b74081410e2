"""The agent: it warms one vLLM engine, and says when that is done."""

import glowplug_plugin.moved  # noqa: F401
