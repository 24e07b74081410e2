"""The agent's HTTP port: `/healthz`, `/readyz`, `/status` and `/metrics`."""

from glowplug_plugin import moved

moved.forward(__name__)
