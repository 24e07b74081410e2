"""Every name that glowplug puts into a cluster."""

from glowplug_plugin import __version__

GROUP = "glowplug.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "VLLMDeployment"
PLURAL = "vllmdeployments"
SHORT_NAME = "vllmd"
MANAGER = "glowplug"

# The chart's default. No image is published, and nobody else can push to this name.
DEFAULT_IMAGE = f"localhost/glowplug:{__version__}"

# A Deployment's selector can never change, so it holds this one label and no other.
NAME_LABEL = f"{GROUP}/name"
CONFIG_ANNOTATION = f"{GROUP}/agent-config"
ORDER_ANNOTATION = f"{GROUP}/order"
SIBLINGS_ANNOTATION = f"{GROUP}/siblings"
# Tells Prometheus how to scrape vLLM.
SCHEME_ANNOTATION = f"{GROUP}/scheme"
TEMPLATE_ANNOTATION = f"{GROUP}/template-hash"
NODES_ANNOTATION = f"{GROUP}/nodes"

# What users put on a resource.
REPAIR_ANNOTATION = f"{GROUP}/repair"
RENDER_ANNOTATION = f"{GROUP}/render"
ROLLBACK_ANNOTATION = f"{GROUP}/rollback"

# What `inject` puts on the pods of a workload that is not ours, and the last on the workload itself.
WORKLOAD_LABEL = f"{GROUP}/workload"
DRIFT_ACTION_ANNOTATION = f"{GROUP}/drift-action"
SHARE_ANNOTATION = f"{GROUP}/share-caches"
RECORD_ANNOTATION = f"{GROUP}/injected"
LAYOUT_ANNOTATION = f"{GROUP}/original-layout"

# What users put on a pod for the webhook. It also reads the drift action and `share-caches` above.
INJECT_LABEL = f"{GROUP}/inject"
CONTAINER_ANNOTATION = f"{GROUP}/container"
OBSERVE_ANNOTATION = f"{GROUP}/observe-only"
SETTINGS_ANNOTATION = f"{GROUP}/config"
# What the webhook adds if it has warnings, since a controller that makes a pod shows them to nobody.
WARNINGS_ANNOTATION = f"{GROUP}/warnings"

# What the operator puts on a child.
APPLIED_ANNOTATION = f"{GROUP}/applied-hash"
SPEC_ANNOTATION = f"{GROUP}/spec-hash"
RENDERED_ANNOTATION = f"{GROUP}/rendered-template"
EARLIER_ANNOTATION = f"{GROUP}/earlier-templates"
RETRY_ANNOTATION = f"{GROUP}/retried-at"

# Kubernetes' own.
RESTARTED_ANNOTATION = "kubectl.kubernetes.io/restartedAt"
REVISION_ANNOTATION = "deployment.kubernetes.io/revision"
DELETION_COST_ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
REPLICA_SET_LABEL = "pod-template-hash"

# Controllers that act on a Deployment and know nothing of our resource: Kueue and Reloader. The children
# inherit the resource's labels and annotations in these domains and their subdomains.
PEER_DOMAINS = ("kueue.x-k8s.io", "reloader.stakater.com")
# They restart pods by setting an environment variable with such a prefix, which is not undone.
PEER_VARIABLES = ("STAKATER_",)

ENGINE_CONTAINER = "vllm"
AGENT_CONTAINER = "glowplug"
ENGINE_PORT_NAME = "http"
AGENT_PORT_NAME = "glowplug"
SERVICE_PORT = 8000
GPU_RESOURCE = "nvidia.com/gpu"


def selector(name: str) -> dict[str, str]:
    return {NAME_LABEL: name}


def selector_text(name: str) -> str:
    return f"{NAME_LABEL}={name}"


def labels(name: str) -> dict[str, str]:
    return {
        "app.kubernetes.io/name": "vllm",
        "app.kubernetes.io/instance": name,
        "app.kubernetes.io/managed-by": MANAGER,
        **selector(name),
    }


def command(verb: str, namespace: str, name: str, *options: str) -> str:
    """Returns a `glowplug` command for one resource, as a message gives it."""
    return f"`{' '.join(['glowplug', verb, name, '-n', namespace, *options])}`"
