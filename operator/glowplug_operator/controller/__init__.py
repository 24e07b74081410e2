"""Turns watch events into reconciles, which read the cluster, ask `policy`, and write."""
