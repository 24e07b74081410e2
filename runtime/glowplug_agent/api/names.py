"""The names by which the operator, the pod and the agent find each other."""

from glowplug_plugin.channel import DIR_ENV, POD_IPS_ENV, SOCKET_FILE

__all__ = ["DIR_ENV", "POD_IPS_ENV", "SOCKET_FILE"]

PORT = 9480
# With a slash and a digest after it, where the agent serves an archive of its compile caches.
CACHES_PATH = "/caches"
# Where a leader's agent takes its workers' reports, and where a worker's agent confirms that it sent them.
GROUP_PATH, PROOF_PATH = "/group", "/group/proof"

POD_UID_ENV = "GLOWPLUG_POD_UID"
ORDER_FILE_ENV = "GLOWPLUG_ORDER_FILE"
SIBLINGS_FILE_ENV = "GLOWPLUG_SIBLINGS_FILE"
# The agents of a multi-node model: their addresses, or `LWS_GROUP` to take those from LeaderWorkerSet.
GROUP_ENV, LWS_GROUP = "GLOWPLUG_GROUP", "LeaderWorkerSet"
LWS_LEADER_ENV, LWS_SIZE_ENV, LWS_INDEX_ENV = "LWS_LEADER_ADDRESS", "LWS_GROUP_SIZE", "LWS_WORKER_INDEX"
# These two are used only when the plugin cannot tell the agent.
ENGINE_URL_ENV = "GLOWPLUG_ENGINE_URL"
API_KEY_ENV = "VLLM_API_KEY"
DEFAULT_ENGINE_URL = "http://127.0.0.1:8000"

# The entry point's name, which a VLLM_PLUGINS allowlist has to hold.
PLUGIN_NAME = "glowplug"
# Inside the shared folder: what goes on the engine's PYTHONPATH, and what outlives an agent.
PLUGIN_SUBDIR = "plugin"
STATE_FILE = "state.json"
JOURNAL_FILE = "journal.json"
# vLLM's preStop hook creates this file, and waits until the agent has drained vLLM and removed it.
STOPPING_FILE = "stopping"
# vLLM's liveness probe fails while this file exists.
RESTART_FILE = "restart"
# Has the preStop hook kill the container's processes, if SIGTERM does not end them.
KILL_FILE = "kill"
