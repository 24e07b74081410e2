"""Parses YAML as Kubernetes does, and edits its text without reformatting it."""
