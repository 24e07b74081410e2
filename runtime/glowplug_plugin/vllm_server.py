"""The hooks into vLLM's API server, and the settings that it reports."""

import base64
import functools
import inspect
import io
import os
import sys
from collections.abc import Callable
from typing import Any

from glowplug_plugin import safe_hooks, vllm_kv
from glowplug_plugin.vllm_hooks import HEADLESS_ENV, MAX_WORD, Callback, command_line, limits, ports

_REQUEST_LIMITS = ("VLLM_MAX_COMPLETION_PROMPTS", "VLLM_MAX_N_SEQUENCES")


def on_server(callback: Callback) -> None:
    """Calls back with an API server's engine client and settings, just before it starts to listen."""

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        async def wrapped(*args: Any, **kwargs: Any) -> Any:
            result = await original(*args, **kwargs)
            try:
                given = inspect.signature(original).bind(*args, **kwargs).arguments
                client = given["engine_client"]
                tasks = given.get("supported_tasks") or await client.get_supported_tasks()
                settings = _settings(given["args"], given["state"].vllm_config, tasks)
                settings["limits"].update(safe_hooks.attempt("media limits", _media_limits, client) or {})
                callback(client, settings)
            except Exception as error:
                safe_hooks.record("init_app_state", error)
            return result

        return wrapped

    for names in _server_namespaces():
        if inspect.iscoroutinefunction(names.get("init_app_state")):
            names["init_app_state"] = wrap(names["init_app_state"])


def add_middleware(middleware: Callable[[Any], Any]) -> None:
    def add(_: object, app: Any) -> None:
        # vLLM's SageMaker routes build the stack early, and Starlette then takes no more.
        if app.middleware_stack is None:
            app.add_middleware(middleware)
        else:
            app.middleware_stack = middleware(app.middleware_stack)

    for names in _server_namespaces():
        if inspect.isfunction(names.get("build_app")) and "init_app_state" in names:
            safe_hooks.watch(sys.modules[names["__name__"]], "build_app", returned=add)


def default_host(host: str) -> None:
    """Has a server that was given no `--host` listen on this one, where vLLM would take 0.0.0.0."""

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def wrapped(args: Any, *more: Any, **kwargs: Any) -> Any:
            safe_hooks.attempt("setup_server", lambda: setattr(args, "host", args.host or host))
            return original(args, *more, **kwargs)

        return wrapped

    for names in _server_namespaces():
        if inspect.isfunction(names.get("setup_server")):
            names["setup_server"] = wrap(names["setup_server"])


def mark_headless(unless: Callable[[], bool] = lambda: False) -> None:
    """Sets a variable for the workers to inherit under `vllm serve --headless`, which tells them nothing."""

    def mark() -> None:
        if not unless():
            os.environ[HEADLESS_ENV] = "1"

    serve = sys.modules.get("vllm.entrypoints.cli.serve")
    if hasattr(serve, "run_headless"):
        safe_hooks.watch(serve, "run_headless", before=mark)


def unfinished_requests(client: Any) -> int:
    """Counts the requests in the engine. That includes background responses, which have no HTTP request."""
    return int(client.output_processor.get_num_unfinished_requests())


def _server_namespaces() -> list[dict[str, Any]]:
    """Returns the globals of every module that may hold a part of the server. They move between versions."""
    modules = list(sys.modules.items())
    ours = (module for name, module in modules if name == "__main__" or name.startswith("vllm.entrypoints."))
    return [getattr(module, "__dict__", {}) for module in ours]


def listener(args: Any) -> dict[str, Any]:
    """Returns how the API server that has these arguments takes requests."""
    keys = args.api_key or os.environ.get("VLLM_API_KEY") or ""
    return {
        "host": args.host or "",
        "port": args.port,
        "ports": ports(),
        "tls": bool(args.ssl_certfile),
        "command": [*command_line(), *_as_flags(args)],
        "api_key": keys if isinstance(keys, str) else keys[0],
    }


def _settings(args: Any, config: Any, tasks: Any) -> dict[str, Any]:
    import vllm
    from vllm import envs

    parallel = config.parallel_config
    requests = (names.get("CompletionRequest") for names in _server_namespaces())
    return {
        **listener(args),
        "version": vllm.__version__,
        "connectors": safe_hooks.attempt("connectors", vllm_kv.connectors, config) or [],
        "tasks": list(tasks),
        "tools": bool(args.enable_auto_tool_choice and args.tool_call_parser),
        "tokenizer": not (config.model_config.skip_tokenizer_init or getattr(args, "tokens_only", False)),
        "sampling_mask": bool(getattr(config.model_config, "return_sampling_mask", False)),
        "encoder_only": bool(getattr(config, "is_mm_encoder_only", False)),
        "model": str(config.model_config.served_model_name),
        "max_model_len": config.model_config.max_model_len,
        "sequences_per_request": min(getattr(envs, name, sys.maxsize) for name in _REQUEST_LIMITS),
        "servers": getattr(parallel, "_api_process_count", 1) * ports(),
        "engines": parallel.data_parallel_size_local * ports(),
        "all_engines": _all_engines(parallel),
        "ranks": getattr(parallel, "local_world_size", parallel.world_size),
        "world_size": parallel.world_size,
        "token_id_requests": any(
            "logprob_token_ids" in getattr(kind, "model_fields", ()) for kind in requests
        ),
        "limits": limits(config),
        "prompt_embeds": safe_hooks.attempt("prompt embeds", _prompt_embeds, config.model_config) or "",
    }


def _all_engines(parallel: Any) -> int:
    """How many engine cores the server sends to. 0 if a balancer in front gives it only its own pod's."""
    is_local = any(getattr(parallel, f"data_parallel_{mode}_lb", False) for mode in ("external", "hybrid"))
    return 0 if is_local else getattr(parallel, "data_parallel_size", 0)


def _prompt_embeds(model: Any) -> str:
    """Two tokens of zeros, as the field `prompt_embeds` takes them. All share one number, to stay small."""
    if not getattr(model, "enable_prompt_embeds", False):
        return ""
    import torch

    width = getattr(model.hf_text_config, "word_embed_proj_dim", model.get_hidden_size())
    torch.save(torch.zeros(1, 1, dtype=torch.float64).expand(2, width), saved := io.BytesIO())
    return base64.b64encode(saved.getvalue()).decode()


def _media_limits(client: Any) -> dict[str, Any]:
    """Asks the model's processor which media it takes. The config allows every modality that it omits."""
    processor = getattr(getattr(client, "renderer", None), "mm_processor", None)
    if processor is None:
        return {}
    allowed = dict(processor.info.allowed_mm_limits)
    # Some models take images and video as one modality.
    for kind in ("image", "video") if "vision_chunk" in allowed else ():
        allowed.setdefault(kind, allowed["vision_chunk"])
    return {"media": allowed, "images": bool(allowed.get("image"))}


def _as_flags(args: Any) -> list[str]:
    """Writes parsed arguments as flags again, so that those from a `--config` file are among them."""
    given = ((name, value) for name, value in vars(args).items() if value and isinstance(value, int | str))
    return [f"--{name}={value}"[:MAX_WORD] for name, value in given]


def on_request(client: Any, callback: Callback) -> None:
    safe_hooks.after(client, "add_request", callback)
