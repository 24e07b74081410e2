"""Keeps the import paths of earlier releases working. glowplug's own code does not use them.

It is in the plugin because that is the lowest package, which all the others import.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Old path to new path. `module:name` is for a name that the module's successor lacks: it was renamed, it
# went elsewhere, or the module only imported it.
MOVED = {
    "glowplug_agent.boots": "glowplug_agent.engine.discovery",
    "glowplug_agent.boots:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.caretaker": "glowplug_agent.lifecycle.supervisor",
    "glowplug_agent.caretaker:Caretaker": "glowplug_agent.lifecycle.supervisor:Supervisor",
    "glowplug_agent.caretaker:HOOK_SECONDS": "glowplug_agent.lifecycle.signal_files:HOOK_SECONDS",
    "glowplug_agent.caretaker:nudge_for": "glowplug_agent.warmup.probe_request:probe_request_for",
    "glowplug_agent.child": "glowplug_agent.launch.child_process",
    "glowplug_agent.client": "glowplug_agent.engine.http",
    "glowplug_agent.config": "glowplug_agent.api.config",
    "glowplug_agent.documents": "glowplug_cli.yamledit.documents",
    "glowplug_agent.documents:InputError": "glowplug_agent.api.errors:InputError",
    "glowplug_agent.documents:LOCAL_PATH": "glowplug_agent.api.config:LOCAL_PATH",
    "glowplug_agent.documents:MAX_BYTES": "glowplug_agent.api.files:MAX_BYTES",
    "glowplug_agent.documents:Source": "glowplug_agent.api.files:Source",
    "glowplug_agent.documents:describe": "glowplug_agent.api.errors:describe",
    "glowplug_agent.documents:read_source": "glowplug_agent.api.files:read_source",
    "glowplug_agent.drain": "glowplug_agent.lifecycle.drain",
    "glowplug_agent.hangs": "glowplug_agent.lifecycle.hang_detector",
    "glowplug_agent.hangs:Hangs": "glowplug_agent.lifecycle.hang_detector:HangDetector",
    "glowplug_agent.hangs:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.install": "glowplug_agent.launch.install_plugin",
    "glowplug_agent.launch": "glowplug_agent.launch.main",
    "glowplug_agent.launch:Caretaker": "glowplug_agent.lifecycle.supervisor:Supervisor",
    "glowplug_agent.launch:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.launch:install_plugin": "glowplug_agent.launch.install_plugin:install_plugin",
    "glowplug_agent.lookout": "glowplug_agent.memory.trends",
    "glowplug_agent.lookout:Lookout": "glowplug_agent.memory.trends:MemoryTracker",
    "glowplug_agent.lookout:Record": "glowplug_agent.lifecycle.state:Record",
    "glowplug_agent.lookout:Watch": "glowplug_agent.memory.trends:WorkerTrends",
    "glowplug_agent.members": "glowplug_agent.engine.plugin_link",
    "glowplug_agent.members:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.metrics": "glowplug_agent.server.metrics",
    "glowplug_agent.names": "glowplug_agent.api.names",
    "glowplug_agent.nudge": "glowplug_agent.warmup.probe_request",
    "glowplug_agent.nudge:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.nudge:nudge_for": "glowplug_agent.warmup.probe_request:probe_request_for",
    "glowplug_agent.phases": "glowplug_agent.lifecycle.agent",
    "glowplug_agent.phases:Lookout": "glowplug_agent.memory.trends:MemoryTracker",
    "glowplug_agent.phases:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.record": "glowplug_agent.lifecycle.state",
    "glowplug_agent.reports": "glowplug_agent.engine.plugin_reports",
    "glowplug_agent.reports:Laid": "glowplug_agent.engine.plugin_reports:ArenaReport",
    "glowplug_agent.rewarm": "glowplug_agent.lifecycle.rewarm",
    "glowplug_agent.rewarm:NUDGE_SECONDS": "glowplug_agent.lifecycle.rewarm:PROBE_SECONDS",
    "glowplug_agent.rewarm:nudge_for": "glowplug_agent.warmup.probe_request:probe_request_for",
    "glowplug_agent.samples": "glowplug_agent.api.status",
    "glowplug_agent.server": "glowplug_agent.server.routes",
    "glowplug_agent.status": "glowplug_agent.api.status",
    "glowplug_agent.syntax": "glowplug_cli.yamledit.parser",
    "glowplug_agent.trends": "glowplug_agent.memory.trends",
    "glowplug_agent.trends:LASTING_SECONDS": "glowplug_agent.api.status:LASTING_SECONDS",
    "glowplug_agent.trends:Watch": "glowplug_agent.memory.trends:WorkerTrends",
    "glowplug_agent.user_input": "glowplug_agent.warmup.user_requests",
    "glowplug_agent.user_input:AgentConfig": "glowplug_agent.api.config:AgentConfig",
    "glowplug_agent.user_input:Settings": "glowplug_cli.config_file:Settings",
    "glowplug_agent.user_input:Strict": "glowplug_agent.api.config:Strict",
    "glowplug_agent.user_input:line_of": "glowplug_cli.yamledit.documents:line_of",
    "glowplug_agent.user_input:load_agent_config": "glowplug_cli.config_file:load_agent_config",
    "glowplug_agent.user_input:load_settings": "glowplug_cli.config_file:load_settings",
    "glowplug_agent.user_input:read_documents": "glowplug_cli.yamledit.documents:read_documents",
    "glowplug_agent.user_input:unshared": "glowplug_cli.yamledit.parser:unshared",
    "glowplug_agent.view": "glowplug_agent.server.status",
    "glowplug_agent.view:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.view:STAGES": "glowplug_agent.engine.startup:STAGES",
    "glowplug_agent.view:Stage": "glowplug_agent.api.status:Stage",
    "glowplug_agent.warmup.arena:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.warmup.arena:lay": "glowplug_agent.warmup.arena:allocate",
    "glowplug_agent.warmup.engine:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.warmup.kinds": "glowplug_agent.engine.requests",
    "glowplug_agent.warmup.messages:Laid": "glowplug_agent.engine.plugin_reports:ArenaReport",
    "glowplug_agent.warmup.messages:MEMORY_CURE": "glowplug_agent.warmup.messages:MEMORY_REMEDY",
    "glowplug_agent.warmup.plan:CPU_PROMPT_TOKENS": "glowplug_agent.warmup.capacity:CPU_PROMPT_TOKENS",
    "glowplug_agent.warmup.plan:MEMORY_CURE": "glowplug_agent.warmup.messages:MEMORY_REMEDY",
    "glowplug_agent.warmup.progress:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.warmup.plan:Together": "glowplug_agent.warmup.actions:Together",
    "glowplug_agent.warmup.plan:USER_REQUESTS_AT_ONCE": "glowplug_agent.warmup.user_plan:USER_REQUESTS_AT_ONCE",
    "glowplug_agent.warmup.proof": "glowplug_agent.warmup.verify",
    "glowplug_agent.warmup.proof:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.warmup.sender:CROWDED": "glowplug_agent.warmup.sender:OUTSIDE_TRAFFIC",
    "glowplug_agent.warmup.sender:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.warmup.stages": "glowplug_agent.warmup.run",
    "glowplug_agent.warmup.stages:CROWDED_SHARE": "glowplug_agent.warmup.run:OUTSIDE_TRAFFIC_SHARE",
    "glowplug_agent.warmup.stages:Members": "glowplug_agent.engine.plugin_link:EngineProcesses",
    "glowplug_agent.warmup.stages:nudge_for": "glowplug_agent.warmup.probe_request:probe_request_for",
    "glowplug_operator.api": "glowplug_operator.api.types",
    "glowplug_operator.api:describe": "glowplug_agent.api.errors:describe",
    "glowplug_operator.budgets": "glowplug_operator.controller.pdb",
    "glowplug_operator.cache": "glowplug_operator.kube.cache",
    "glowplug_operator.check": "glowplug_cli.check",
    "glowplug_operator.check.measure": "glowplug_cli.check.measure",
    "glowplug_operator.check.paths": "glowplug_cli.check.paths",
    "glowplug_operator.check.server": "glowplug_cli.check.server",
    "glowplug_operator.check.table": "glowplug_cli.check.table",
    "glowplug_operator.check.verdict": "glowplug_cli.check.verdict",
    "glowplug_operator.children": "glowplug_operator.controller.children",
    "glowplug_operator.cli": "glowplug_cli.main",
    "glowplug_operator.cli:__version__": "glowplug_plugin:__version__",
    "glowplug_operator.cli:check": "glowplug_cli.main:check",
    "glowplug_operator.cli:completion": "glowplug_cli.main:completion",
    "glowplug_operator.cli:inject": "glowplug_cli.main:inject",
    "glowplug_operator.cli:operator": "glowplug_cli.main:operator",
    "glowplug_operator.cli:render": "glowplug_cli.main:render",
    "glowplug_operator.cli:run": "glowplug_cli.main:run",
    "glowplug_operator.cli:status": "glowplug_cli.main:status",
    "glowplug_operator.cli.check": "glowplug_cli.commands.check",
    "glowplug_operator.cli.completion": "glowplug_cli.commands.completion",
    "glowplug_operator.cli.inject": "glowplug_cli.commands.inject",
    "glowplug_operator.cli.manners": "glowplug_cli.errors",
    "glowplug_operator.cli.operator": "glowplug_cli.commands.operator",
    "glowplug_operator.cli.options": "glowplug_cli.options",
    "glowplug_operator.cli.render": "glowplug_cli.commands.render",
    "glowplug_operator.cli.run": "glowplug_cli.commands.run",
    "glowplug_operator.cli.status": "glowplug_cli.commands.status",
    "glowplug_operator.cluster": "glowplug_operator.kube.cluster",
    "glowplug_operator.conditions": "glowplug_operator.api.conditions",
    "glowplug_operator.connection": "glowplug_operator.kube.client",
    "glowplug_operator.connection:current_context": "glowplug_operator.kube.credentials:current_context",
    "glowplug_operator.controller": "glowplug_operator.controller.workqueue",
    "glowplug_operator.controller:Observer": "glowplug_operator.controller.injected_pods:InjectedPodsReconciler",
    "glowplug_operator.controller:next_turn": "glowplug_operator.controller.workqueue:next_reconcile",
    "glowplug_operator.crd": "glowplug_operator.api.crd",
    "glowplug_operator.diagnosis": "glowplug_operator.policy.diagnosis",
    "glowplug_operator.drift": "glowplug_operator.policy.drift",
    "glowplug_operator.drift:OF_THE_CACHE": "glowplug_operator.policy.drift.verdicts:CACHE_VERDICTS",
    "glowplug_operator.drift:Suspicion": "glowplug_operator.policy.drift:PendingVerdict",
    "glowplug_operator.edits": "glowplug_operator.controller.edits",
    "glowplug_operator.election": "glowplug_operator.kube.leader_election",
    "glowplug_operator.events": "glowplug_operator.policy.events",
    "glowplug_operator.flags": "glowplug_operator.manifests.vllm_flags",
    "glowplug_operator.health": "glowplug_operator.manager.health",
    "glowplug_operator.health:TURN_SECONDS": "glowplug_operator.manager.health:STUCK_RECONCILE_SECONDS",
    "glowplug_operator.inject": "glowplug_cli.inject",
    "glowplug_operator.inject:line_of": "glowplug_cli.yamledit.documents:line_of",
    "glowplug_operator.inject.choice": "glowplug_cli.inject.choice",
    "glowplug_operator.inject.document": "glowplug_cli.inject.document",
    "glowplug_operator.inject.editor": "glowplug_cli.yamledit.editor",
    "glowplug_operator.inject.editor:Manner": "glowplug_cli.yamledit.emit:Style",
    "glowplug_operator.inject.engines": "glowplug_cli.inject.engines",
    "glowplug_operator.inject.gates": "glowplug_cli.inject.probes",
    "glowplug_operator.inject.layout": "glowplug_cli.inject.layout",
    "glowplug_operator.inject.options": "glowplug_cli.inject.options",
    "glowplug_operator.inject.spelling": "glowplug_cli.yamledit.emit",
    "glowplug_operator.inject.spelling:Manner": "glowplug_cli.yamledit.emit:Style",
    "glowplug_operator.inject.undo": "glowplug_cli.inject.undo",
    "glowplug_operator.inject.wiring": "glowplug_cli.inject.wiring",
    "glowplug_operator.inject.wiring:GUARANTEED": "glowplug_operator.manifests.resources:GUARANTEED",
    "glowplug_operator.inject.wiring:amount": "glowplug_operator.api.quantity:amount",
    "glowplug_operator.inject.workloads": "glowplug_cli.inject.workloads",
    "glowplug_operator.injected": "glowplug_operator.policy.repair.injected_pods",
    "glowplug_operator.injected:MEMORY": "glowplug_operator.policy.repair.choice:ATTEMPT_WINDOW",
    "glowplug_operator.injected:OF_THE_CACHE": "glowplug_operator.policy.drift.verdicts:CACHE_VERDICTS",
    "glowplug_operator.injected:Suspicion": "glowplug_operator.policy.drift:PendingVerdict",
    "glowplug_operator.logs": "glowplug_operator.telemetry.logs",
    "glowplug_operator.manifests.merge:describe": "glowplug_agent.api.errors:describe",
    "glowplug_operator.metrics": "glowplug_operator.telemetry.metrics",
    "glowplug_operator.mounts": "glowplug_operator.controller.mounts",
    "glowplug_operator.names": "glowplug_operator.api.names",
    "glowplug_operator.observer": "glowplug_operator.controller.injected_pods",
    "glowplug_operator.observer:Observer": "glowplug_operator.controller.injected_pods:InjectedPodsReconciler",
    "glowplug_operator.offline": "glowplug_cli.render",
    "glowplug_operator.offline:line_of": "glowplug_cli.yamledit.documents:line_of",
    "glowplug_operator.overview": "glowplug_cli.status",
    "glowplug_operator.overview.advice": "glowplug_cli.status.advice",
    "glowplug_operator.overview.advice:MEMORY_CURE": "glowplug_agent.warmup.messages:MEMORY_REMEDY",
    "glowplug_operator.overview.figures": "glowplug_cli.status.figures",
    "glowplug_operator.overview.gather": "glowplug_cli.status.gather",
    "glowplug_operator.overview.kubeconfig": "glowplug_operator.kube.credentials",
    "glowplug_operator.overview.model": "glowplug_cli.status.model",
    "glowplug_operator.overview.page": "glowplug_cli.status.page",
    "glowplug_operator.overview.reader": "glowplug_cli.status.reader",
    "glowplug_operator.overview.text": "glowplug_cli.status.text",
    "glowplug_operator.overview.views": "glowplug_cli.status.views",
    "glowplug_operator.pods": "glowplug_operator.policy.facts",
    "glowplug_operator.quantities": "glowplug_operator.api.quantity",
    "glowplug_operator.reconcile": "glowplug_operator.controller.vllmdeployment",
    "glowplug_operator.reconcile:REPORT_LIFETIME": "glowplug_operator.controller.agent_scraper:REPORT_LIFETIME",
    "glowplug_operator.reconcile:Report": "glowplug_agent.api.status:Status",
    "glowplug_operator.reconcile:TrialNeededError": "glowplug_operator.policy.repair.fleet:DryRunNeededError",
    "glowplug_operator.records": "glowplug_operator.api.types",
    "glowplug_operator.redact": "glowplug_operator.controller.redact",
    "glowplug_operator.rendering": "glowplug_operator.manifests.pinned_template",
    "glowplug_operator.repair": "glowplug_operator.policy.repair",
    "glowplug_operator.repair.choice": "glowplug_operator.policy.repair.choice",
    "glowplug_operator.repair.choice:MEMORY": "glowplug_operator.policy.repair.choice:ATTEMPT_WINDOW",
    "glowplug_operator.repair.choice:OF_THE_CACHE": "glowplug_operator.policy.drift.verdicts:CACHE_VERDICTS",
    "glowplug_operator.repair.fleet": "glowplug_operator.policy.repair.fleet",
    "glowplug_operator.repair.fleet:Suspicion": "glowplug_operator.policy.drift:PendingVerdict",
    "glowplug_operator.repair.fleet:TrialNeededError": "glowplug_operator.policy.repair.fleet:DryRunNeededError",
    "glowplug_operator.repair.guards": "glowplug_operator.policy.repair.guards",
    "glowplug_operator.repair.guards:TrialNeededError": "glowplug_operator.policy.repair.fleet:DryRunNeededError",
    "glowplug_operator.repair.requests": "glowplug_operator.policy.repair.requests",
    "glowplug_operator.repair.steps": "glowplug_operator.policy.repair.steps",
    "glowplug_operator.replica": "glowplug_operator.manager.main",
    "glowplug_operator.replica:Observer": "glowplug_operator.controller.injected_pods:InjectedPodsReconciler",
    "glowplug_operator.rollout": "glowplug_operator.policy.rollout",
    "glowplug_operator.scrape": "glowplug_operator.controller.agent_scraper",
    "glowplug_operator.status": "glowplug_operator.policy.status",
    "glowplug_operator.terminal": "glowplug_cli.terminal",
    "glowplug_operator.verdicts": "glowplug_operator.policy.drift.verdicts",
    "glowplug_operator.verdicts:OF_THE_CACHE": "glowplug_operator.policy.drift.verdicts:CACHE_VERDICTS",
    "glowplug_operator.watches": "glowplug_operator.controller.handlers",
    "glowplug_operator.watches:path_of": "glowplug_operator.kube.cluster:path_of",
    "glowplug_plugin.accounts": "glowplug_plugin.memory_split",
    "glowplug_plugin.accounts:Accounts": "glowplug_plugin.memory_split:MemoryBreakdown",
    "glowplug_plugin.accounts:Allocator": "glowplug_plugin.allocator:Allocator",
    "glowplug_plugin.causes": "glowplug_plugin.startup_errors",
    "glowplug_plugin.channel:Member": "glowplug_plugin.channel:Reporter",
    "glowplug_plugin.company": "glowplug_plugin.worker_reporter",
    "glowplug_plugin.company:Company": "glowplug_plugin.worker_reporter:SharedBatches",
    "glowplug_plugin.company:OWN_ID": "glowplug_plugin.channel:OWN_ID",
    "glowplug_plugin.guard": "glowplug_plugin.safe_hooks",
    "glowplug_plugin.intake": "glowplug_plugin.request_counter",
    "glowplug_plugin.intake:Intake": "glowplug_plugin.request_counter:RequestCounter",
    "glowplug_plugin.internals": "glowplug_plugin.vllm_hooks",
    "glowplug_plugin.internals:add_middleware": "glowplug_plugin.vllm_server:add_middleware",
    "glowplug_plugin.internals:mark_headless": "glowplug_plugin.vllm_server:mark_headless",
    "glowplug_plugin.internals:on_request": "glowplug_plugin.vllm_server:on_request",
    "glowplug_plugin.internals:on_server": "glowplug_plugin.vllm_server:on_server",
    "glowplug_plugin.internals:unfinished_requests": "glowplug_plugin.vllm_server:unfinished_requests",
    "glowplug_plugin.ledger": "glowplug_plugin.memory_split",
    "glowplug_plugin.ledger:Holdings": "glowplug_plugin.vllm_hooks:Holdings",
    "glowplug_plugin.members": "glowplug_plugin.reporters",
    "glowplug_plugin.members:Arena": "glowplug_plugin.arena:Arena",
    "glowplug_plugin.members:Company": "glowplug_plugin.worker_reporter:SharedBatches",
    "glowplug_plugin.members:Compiles": "glowplug_plugin.compiles:Compiles",
    "glowplug_plugin.members:Intake": "glowplug_plugin.request_counter:RequestCounter",
    "glowplug_plugin.members:Member": "glowplug_plugin.channel:Reporter",
}
_OLD_MODULES = {old.partition(":")[0] for old in MOVED}


class _Forwarder(ModuleType):
    """A module whose old names are read and set at their new place, so that patching them still works."""

    def __place(self, name: str) -> tuple[ModuleType, str] | None:
        successor = None if name.startswith("__") else MOVED.get(self.__name__)
        if (path := MOVED.get(f"{self.__name__}:{name}", successor)) is None:
            return None
        module, _, new_name = path.partition(":")
        return importlib.import_module(module), new_name or name

    def __is_submodule(self, name: str) -> bool:
        may_be = "__path__" in super().__dict__ and f"{self.__name__}:{name}" not in MOVED
        return may_be and importlib.util.find_spec(f"{self.__name__}.{name}") is not None

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in vars(self) if not each.startswith("_")]
        if self.__is_submodule(name):
            return importlib.import_module(f"{self.__name__}.{name}")
        if place := self.__place(name):
            return getattr(*place)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Python binds each submodule to its package, which must hide no name. `__getattr__` finds it.
        if isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}":
            return
        if place := self.__place(name):
            setattr(*place, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if place := self.__place(name):
            delattr(*place)
        else:
            super().__delattr__(name)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """A copy of the namespace, for `vars` and `dir`. Undoing a patch deletes a name that is not in it."""
        moved = vars(importlib.import_module(MOVED[self.__name__])) if self.__name__ in MOVED else {}
        renamed = [old.partition(":")[2] for old in MOVED if old.startswith(f"{self.__name__}:")]
        return moved | {name: getattr(self, name) for name in renamed} | super().__dict__


class _RealModuleLoader(SourceFileLoader):
    """Adds its old names to a module that still exists under its old path."""

    def exec_module(self, module: ModuleType) -> None:
        # On a reload it is a forwarder already, whose `__dict__` is a copy.
        module.__class__ = ModuleType
        super().exec_module(module)
        module.__class__ = _Forwarder


class _Importer:
    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        if name in MOVED and not MOVED[name].startswith(f"{name}."):
            is_package = any(old.startswith(f"{name}.") for old in MOVED)
            return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]
        # It only lost some names, or became a package of the same name.
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _RealModuleLoader(name, spec.origin)
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Forwarder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


# First, or an old folder that still holds a __pycache__ would be taken for a namespace package.
sys.meta_path.insert(0, _Importer())
