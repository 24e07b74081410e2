"""The agent's HTTP port: `/healthz`, `/readyz`, `/status` and `/metrics`."""
