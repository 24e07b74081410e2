"""Turns watch events into reconciles, which read the cluster, ask `policy`, and write."""

from glowplug_plugin import moved

moved.forward(__name__)
