"""A worker's kernels: counts them, records them, and has a first start's built ahead."""

import functools
from collections.abc import Callable
from typing import Any

from glowplug_plugin import safe_hooks, triton_hooks, vllm_compiling, vllm_hooks
from glowplug_plugin.compiles import Compiles
from glowplug_plugin.kernel_builder import Builder
from glowplug_plugin.kernel_records import FIRST_START, Records
from glowplug_plugin.kernel_store import Store


class Kernels:
    """Made once the worker has its device. `notify` asks for a report."""

    def __init__(self, worker: Any, compiles: Compiles, notify: Callable[[], None]) -> None:
        self._compiles, self._builder = compiles, Builder()
        self._in_sweep = self._has_begun = False
        # Whether kernels go onto the GPU before the next step: those of records, and once those of vLLM.
        self.may_place = self._has_unlaunched = False
        self._device = device = vllm_hooks.device_of(worker)
        self._has_triton = has_triton = device.type == "cuda" and triton_hooks.can_record()
        # Now, since vLLM changes its config and moves Triton's cache as it starts.
        model, configuration = vllm_compiling.cache_keys(worker)
        self._first_folder = triton_hooks.cache_folder() if has_triton else ""
        self._sampler = vllm_compiling.sampler_facts(worker) if has_triton else None
        self._store = Store(
            vllm_compiling.cache_root(), [model, has_triton and triton_hooks.version()], configuration
        )
        self.records = Records(self._store, worker.rank, device.index if has_triton else None, notify)
        compiles.on_compile = lambda record: self.records.add(record, in_sweep=self._in_sweep)

    @property
    def is_building(self) -> bool:
        """Whether the builder or the records' threads may be filling Triton's cache, which no hook sees."""
        return self._builder.is_running or self.records.is_busy

    def obey(self, command: dict[str, Any]) -> None:
        match command["do"]:
            case "begin" if self._has_triton and not self._has_begun:
                self._begin(command["sweeps"])
            case "load":
                self.records.load(command["seconds"])
            case "place":
                self.may_place, self._has_unlaunched = True, self._has_triton
            case "watch":
                self.records.begin_sweep()
                self._in_sweep = True
            case "unwatch":
                self._in_sweep = False
            case "warmed":
                self._builder.stop()
                self.records.warmed(command["seconds"])

    def place(self) -> None:
        """Runs between two steps, where the kernels' first launches would load them."""
        self.records.place()
        if self._has_unlaunched:
            self._has_unlaunched = False
            safe_hooks.attempt("kernel loading", triton_hooks.load_unlaunched, self._device.index)

    def _begin(self, sweeps: list[str]) -> None:
        # A restarted agent asks again.
        self._has_begun = True
        triton_hooks.also_look_in({self._first_folder, *self._store.cache_folders()})
        if sweeps and self._sampler and self._store.note(FIRST_START) is None:
            self._builder.start(sweeps, self._sampler, self._first_folder)

    @functools.cached_property
    def _model_compile(self) -> str:
        """Read for the first report, just after capture, so that later compiles do not count."""
        return vllm_compiling.model_compile()

    def report(self) -> dict[str, Any]:
        counts, records = self._compiles.sources, self.records
        ours = {"built_ahead": self._builder.built(), "recorded": records.loaded, "dropped": records.dropped}
        return {
            "kernels": counts and counts | ours,
            "records": records.report(),
            "model_compile": self._model_compile,
        }
