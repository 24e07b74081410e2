"""Decides which container of each pod gets the agent, from `--container` or from what the pod runs."""

from glowplug_agent.api.errors import InputError
from glowplug_cli.inject import engines
from glowplug_cli.inject.engines import Likeness
from glowplug_cli.inject.workloads import KSERVE_ENGINE, Template, name_of
from glowplug_operator.api.types import Json


class Choice:
    """Picks each pod's vLLM container. `wishes` are the `--container` values for all the `templates`."""

    def __init__(self, wishes: tuple[str, ...], templates: list[Template]) -> None:
        self._requested = wishes
        pods = [(template, template.containers(pod)) for template in templates for pod in template.pods]
        pairs = [(template, container) for template, containers in pods for container in containers]
        # A bare name such as `main` must not also catch the web server in the next document.
        self._like_vllm = {container["name"] for _, container in pairs if engines.likeness(container)}
        named = [(template, container["name"]) for template, container in pairs]
        named += [(template, KSERVE_ENGINE) for template in templates if template.has_presets]
        known = {each for template, name in named for each in (name, f"{name_of(template.owner)}/{name}")}
        if unknown := [each for each in wishes if each not in known]:
            listed = ", ".join(sorted(str(each) for each in known if "/" in str(each))[:8]) or "none"
            raise InputError(f"--container {unknown[0]}: there is no such container. The file has {listed}.")

    def _requested_in(self, template: Template, containers: list[Json]) -> list[Json]:
        workload = name_of(template.owner)
        return [each for each in containers if f"{workload}/{each['name']}" in self._requested] or [
            each
            for each in containers
            if each["name"] in self._requested
            and (engines.likeness(each) or each["name"] not in self._like_vllm)
        ]

    def of(self, template: Template, pod: str, earlier: str | None) -> str | None:
        """Returns the name of the pod's vLLM container, or None. `earlier` is what the last run chose."""
        containers = template.containers(pod)
        if len(requested := self._requested_in(template, containers)) > 1:
            raise InputError("--container names two containers of one pod. The agent looks after one engine.")
        if requested:
            return str(requested[0]["name"])
        if any(each["name"] == earlier for each in containers):
            return earlier
        if template.has_presets:
            return None if engines.is_another_engine(containers) else KSERVE_ENGINE
        found = engines.find(containers)
        return found["name"] if found else None


def near_misses(template: Template) -> list[str]:
    """Returns a warning for each container that resembles vLLM and was not chosen."""
    containers = [each for pod in template.pods for each in template.containers(pod)]
    return [
        f"left as it is, since {each['name']!r} does not seem to run vLLM's server. "
        f"If it does, add --container {name_of(template.owner)}/{each['name']}."
        for each in containers
        if engines.likeness(each) is Likeness.HINTED
        or (template.has_presets and each["name"] == KSERVE_ENGINE)
    ]
