"""Loads the API server's address and credentials from a kubeconfig or a pod's service account."""

import logging
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from kubernetes.aio.client import Configuration
from kubernetes.aio.client.rest import RESTClientObject
from kubernetes.aio.config import ConfigException, incluster_config, kube_config

_POD_NAMESPACE = Path(incluster_config.SERVICE_TOKEN_FILENAME).with_name("namespace")


class LoginError(Exception):
    """There are no usable credentials. The message is one line, and never holds a token."""

    def __init__(self, problem: str = "", remedy: str = "") -> None:
        super().__init__(f"{problem}. {remedy}." if remedy else problem)
        self.problem = problem


@dataclass(frozen=True)
class Login:
    """The cluster, default namespace and credentials of one kubeconfig context."""

    context: str
    namespace: str
    host: str
    tls: ssl.SSLContext
    authorization: str | None = field(repr=False)
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)
    # The same in the library's form, which also refreshes a pod's token.
    settings: Configuration = field(default_factory=Configuration, repr=False, compare=False)


def current_context(merged: kube_config.KubeConfigMerger) -> str | None:
    """Returns the first file's current context, as kubectl does. The library would take the last file's."""
    return next(filter(None, (file.get("current-context") for file in merged.config_files.values())), None)


async def _load_kubeconfig(settings: Configuration, paths: str, context: str | None) -> tuple[str, str]:
    """Fills `settings`, and returns the context's name and namespace."""
    merged = kube_config.KubeConfigMerger(paths)  # type: ignore[no-untyped-call]
    context = context or current_context(merged)
    known = sorted({each["name"] for each in merged.config["contexts"].value})
    if context not in known:
        what = f"no context {context}" if context else "no current context"
        remedy = f"Give --context one of: {', '.join(known[:12])}" if known else "Log in to a cluster first"
        raise LoginError(f"The kubeconfig has {what}", remedy)
    # With no base path, a relative path starts at the kubeconfig's own directory, as in kubectl.
    loader = kube_config.KubeConfigLoader(merged.config, context, config_base_path=None)  # type: ignore[no-untyped-call]
    # The library only logs a credential plugin's failure, with output that may hold a token, and goes on.
    # This filter collects its records and, since it returns None, keeps them out of the log.
    records: list[logging.LogRecord] = []
    kube_config.logger.addFilter(records.append)  # type: ignore[arg-type]
    try:
        await loader.load_and_set(settings)  # type: ignore[no-untyped-call]
    finally:
        kube_config.logger.removeFilter(records.append)  # type: ignore[arg-type]
    # As in kubectl, a client certificate makes the plugin unnecessary.
    if any(record.levelno >= logging.ERROR for record in records) and not settings.cert_file:
        raise LoginError(f"The credential plugin of context {context} failed", "`kubectl get pods` shows why")
    return str(context), loader.current_context["context"].get("namespace") or "default"


async def log_in(file: str | None, context: str | None, *, as_operator: bool = False) -> Login:
    """Loads in kubectl's order: `file`, KUBECONFIG, ~/.kube/config, then a pod's service account.

    The operator takes the service account whenever KUBECONFIG is not set, and has no default namespace there.
    """
    source = file or os.environ.get("KUBECONFIG") or "~/.kube/config"
    exists = any(os.path.exists(os.path.expanduser(path)) for path in source.split(os.pathsep))  # noqa: ASYNC240, PTH110, PTH111
    wants_kubeconfig = "KUBECONFIG" in os.environ if as_operator else file or context or exists
    settings = Configuration()
    # Accept CA certificates without key identifiers, as kubectl does. Python 3.13 refuses them by default.
    settings.disable_strict_ssl_verification = True
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and not wants_kubeconfig:
            source = "The pod's service account"
            incluster_config.load_incluster_config(settings)  # type: ignore[no-untyped-call]
            context, namespace = "in-cluster", "" if as_operator else _POD_NAMESPACE.read_text().strip()
        elif exists:
            context, namespace = await _load_kubeconfig(settings, source, context)
        else:
            raise LoginError(f"There is no kubeconfig at {source}", "Set KUBECONFIG, or give --kubeconfig")
        tls = RESTClientObject(settings).ssl_context
    except LoginError:
        raise
    except Exception as error:
        # Tokens may be quoted by a YAML error, and by the library's own errors after " in ".
        why = str(error) if isinstance(error, ConfigException | OSError) else type(error).__name__
        why = why.partition(" in ")[0].rstrip(".")
        raise LoginError(f"{source} cannot be used ({why})", "Try it with `kubectl get pods`") from None
    token = await settings.get_api_key_with_prefix("BearerToken", "authorization")
    server_name, proxy = settings.tls_server_name, settings.proxy
    return Login(context, namespace, settings.host, tls, token, server_name, proxy, settings)
