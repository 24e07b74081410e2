"""The `glowplug` command line."""
