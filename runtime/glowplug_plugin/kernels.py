"""A worker's kernels: counts them, records them, and has a first start's built ahead."""

from collections.abc import Callable
from typing import Any

from glowplug_plugin import safe_hooks, triton_hooks, vllm_hooks
from glowplug_plugin.compiles import Compiles
from glowplug_plugin.kernel_builder import Builder
from glowplug_plugin.kernel_records import FIRST_START, Records
from glowplug_plugin.kernel_store import Store


class Kernels:
    """Made once the worker has its device. `notify` asks for a report."""

    def __init__(self, worker: Any, compiles: Compiles, notify: Callable[[], None]) -> None:
        self._compiles, self._builder = compiles, Builder()
        self._in_sweep = self._has_begun = False
        device, self._gpu = vllm_hooks.device_of(worker), None
        if device.type == "cuda" and triton_hooks.can_record():
            self._gpu, self._first_folder = triton_hooks.target(), triton_hooks.cache_folder()
        # Now, since vLLM changes its config as it starts.
        model, configuration = vllm_hooks.cache_keys(worker)
        compiler = self._gpu and [self._gpu, triton_hooks.version()]
        self._store = Store(vllm_hooks.cache_root(), [model, compiler], configuration)
        self._sampler = self._gpu and safe_hooks.attempt("sampler facts", vllm_hooks.sampler_facts, worker)
        self.records = Records(self._store, worker.rank, device.index if self._gpu else None, notify)
        compiles.on_compile = lambda record: self.records.add(record, in_sweep=self._in_sweep)

    def obey(self, command: dict[str, Any]) -> None:
        match command["do"]:
            case "begin" if self._gpu and not self._has_begun:
                self._begin(command["sweeps"], self._gpu)
            case "load":
                self.records.load(command["seconds"])
            case "watch" | "unwatch":
                self._in_sweep = command["do"] == "watch"
            case "swept":
                self.records.swept(command["name"])
            case "warmed":
                self._builder.stop()
                self.records.warmed(command["seconds"])

    def _begin(self, sweeps: list[str], gpu: dict[str, Any]) -> None:
        # A restarted agent asks again.
        self._has_begun = True
        triton_hooks.also_look_in({self._first_folder, *self._store.cache_folders()})
        if sweeps and self._sampler and self._store.note(FIRST_START) is None:
            self._builder.start(sweeps, self._sampler, gpu, self._first_folder)

    def report(self) -> dict[str, Any]:
        counts, records = self._compiles.sources, self.records
        ours = {"built_ahead": self._builder.built(), "recorded": records.loaded, "dropped": records.dropped}
        return {"kernels": counts and counts | ours, "records": records.report()}
