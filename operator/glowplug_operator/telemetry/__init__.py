"""The operator's own metrics and log."""
