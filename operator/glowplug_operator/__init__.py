"""The Kubernetes operator."""

import glowplug_plugin.moved  # noqa: F401
