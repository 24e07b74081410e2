"""Finds the cluster, the namespace and the credentials that kubectl would use."""

import logging
import logging.handlers
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from kubernetes.aio.client import Configuration
from kubernetes.aio.client.rest import RESTClientObject
from kubernetes.aio.config import ConfigException, incluster_config, kube_config

from glowplug_operator.kube.client import current_context

_POD_NAMESPACE = Path(incluster_config.SERVICE_TOKEN_FILENAME).with_name("namespace")


class LoginError(Exception):
    """The message is one line, with the cure."""


@dataclass(frozen=True)
class Login:
    context: str
    namespace: str
    host: str
    tls: ssl.SSLContext
    authorization: str | None = field(repr=False)
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)


async def _from_files(paths: str, context: str | None, settings: Configuration) -> tuple[str, str]:
    merged = kube_config.KubeConfigMerger(paths)  # type: ignore[no-untyped-call]
    files = list(merged.config_files.values())
    context = context or current_context(merged)
    known = sorted({each["name"] for file in files for each in file.get("contexts") or []})
    if context not in known:
        what = f"no context {context}" if context else "no current context"
        cure = f"Give --context one of: {', '.join(known[:12])}" if known else "Log in to a cluster first"
        raise LoginError(f"The kubeconfig has {what}. {cure}.")
    loader = kube_config.KubeConfigLoader(merged.config, active_context=context)  # type: ignore[no-untyped-call]
    # The library only logs the failure of a credential plugin, and goes on with no credentials.
    failures, log = logging.handlers.BufferingHandler(16), logging.getLogger(kube_config.__name__)
    failures.setLevel(logging.ERROR)
    log.addHandler(failures)
    try:
        await loader.load_and_set(settings)  # type: ignore[no-untyped-call]
    finally:
        log.removeHandler(failures)
    if failures.buffer:
        raise LoginError(f"The credential plugin of context {context} failed. `kubectl get pods` shows why.")
    return str(context), loader.current_context["context"].get("namespace") or "default"


async def log_in(file: str | None, context: str | None) -> Login:
    paths = file or os.environ.get("KUBECONFIG") or "~/.kube/config"
    settings = Configuration()
    # kubectl takes the CA certificates of older clusters, which Python 3.13 would refuse.
    settings.disable_strict_ssl_verification = True
    try:
        if any(path and Path(path).expanduser().exists() for path in paths.split(os.pathsep)):  # noqa: ASYNC240
            context, namespace = await _from_files(paths, context, settings)
        elif "KUBERNETES_SERVICE_HOST" in os.environ and not (file or context):
            incluster_config.load_incluster_config(settings)  # type: ignore[no-untyped-call]
            context, namespace = "in-cluster", _POD_NAMESPACE.read_text().strip()
        else:
            raise LoginError(f"There is no kubeconfig at {paths}. Set KUBECONFIG, or give --kubeconfig.")
        tls = RESTClientObject(settings).ssl_context
    except LoginError:
        raise
    # The loader lets the YAML parser's errors through, and their text may quote a token.
    except Exception as error:
        why = str(error) if isinstance(error, ConfigException | OSError) else type(error).__name__
        # Its own messages quote whole entries, after this.
        why = why.partition(" in ")[0].rstrip(".")
        raise LoginError(f"{paths} cannot be used ({why}). Try it with `kubectl get pods`.") from None
    token = await settings.get_api_key_with_prefix("BearerToken", "authorization")
    return Login(context, namespace, settings.host, tls, token, settings.tls_server_name, settings.proxy)
