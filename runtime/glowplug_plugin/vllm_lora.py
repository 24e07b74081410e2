"""Has a step launch the LoRA kernels although no adapter is loaded, so that they are warm when one is.

vLLM skips those kernels in a step that has no adapter. Launched anyway, they find no token of theirs and
change nothing. vLLM relies on that itself when it replays a CUDA graph that was captured with adapters.
"""

from typing import Any

from glowplug_plugin import safe_hooks


class AbsentAdapter:
    """While `is_wanted`, the worker's steps launch the LoRA kernels."""

    def __init__(self, manager: Any) -> None:
        self.is_wanted = False
        self._adapters = manager._adapter_manager
        self._batches = [
            getattr(kernels, name)
            for kernels in self._adapters.punica_wrapper_mapping.values()
            for name in ("token_mapping_meta", "prompt_mapping_meta")
        ]
        safe_hooks.after(manager, "set_active_adapters", self._launch_anyway)

    def _launch_anyway(self, *_: Any) -> None:
        if not self.is_wanted:
            return
        # Without this, vLLM would keep our change for a next step of the same shape.
        self._adapters._last_mapping = None
        for batch in self._batches:
            if batch.no_lora_flag_cpu.item():
                batch.num_active_loras_cpu.fill_(1)
                batch.no_lora_flag_cpu.fill_(False)


def absent_adapter(worker: Any) -> AbsentAdapter | None:
    """None without `--enable-lora`, and where vLLM's LoRA kernels are not those that this module knows."""
    manager = getattr(worker.model_runner, "lora_manager", None)
    kernels = getattr(getattr(manager, "_adapter_manager", None), "punica_wrapper_mapping", {}).values()
    batches = [getattr(each, "token_mapping_meta", None) for each in kernels]
    is_known = batches and all(hasattr(batch, "num_active_loras_cpu") for batch in batches)
    return AbsentAdapter(manager) if is_known else None
