"""The agent's two connections to vLLM: HTTP, and the plugin's socket."""
