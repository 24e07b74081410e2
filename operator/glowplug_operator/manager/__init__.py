"""The operator's process: start-up, leader election and health probes."""
