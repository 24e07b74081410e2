"""Tracks each worker's memory over time."""
