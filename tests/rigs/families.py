"""The model families that the pretend GPU serves: for each, a generated model, its flags and its users.

with FAMILIES["moe"].engine(folder) as engine:
    engine.wait_ready()
    change = FAMILIES["moe"].serve_users(engine)
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tests.rigs import family_configs as configs
from tests.rigs import payloads, traffic
from tests.rigs.counts import Change, counting
from tests.rigs.engine import PROBE, Engine, fetch
from tests.rigs.family_configs import Json
from tests.rigs.paths import CACHE, MODELS
from tests.rigs.traffic import Features

Files = Mapping[str, Json | bytes]

# A model's path is part of torch.compile's key, so it stays the same from run to run.
FOLDER = MODELS / "families"
# An eighth of vLLM's default, which shortens the graph capture and the warm-up.
MAX_SEQS = 128


def _tokenizer() -> dict[str, Json]:
    names = ("tokenizer.json", "tokenizer_config.json")
    return {name: json.loads((MODELS / "llama" / name).read_text()) for name in names}


def _vision_files() -> Files:
    files = _tokenizer()
    added = files["tokenizer.json"]["added_tokens"]
    for index, token in enumerate(configs.VISION_TOKENS):
        added.append(added[-1] | {"id": configs.VOCAB + index, "content": token})
    files["tokenizer_config.json"]["chat_template"] = configs.QWEN3_VL_TEMPLATE
    return files | configs.QWEN3_VL_PROCESSORS


def _adapter(folder: str, rank: int, modules: Mapping[str, tuple[int, int]]) -> dict[str, Json | bytes]:
    """`modules` gives the width of the input and of the output of each."""
    shapes = {}
    for module, (inputs, outputs) in modules.items():
        shapes[f"base_model.model.model.layers.0.{module}.lora_A.weight"] = (rank, inputs)
        shapes[f"base_model.model.model.layers.0.{module}.lora_B.weight"] = (outputs, rank)
    targets = [module.split(".")[1] for module in modules]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    return {
        f"{folder}/adapter_config.json": config,
        f"{folder}/adapter_model.safetensors": payloads.safetensors(shapes),
    }


def _lora_files() -> Files:
    attention = {"self_attn.q_proj": (4096, 4096), "self_attn.v_proj": (4096, 1024)}
    mlp = {"mlp.gate_proj": (4096, 12288), "mlp.up_proj": (4096, 12288), "mlp.down_proj": (12288, 4096)}
    return _adapter("narrow", 8, attention) | _adapter("wide", 16, attention | mlp)


def _write(path: Path, content: Json | bytes) -> None:
    """Leaves a file that is right alone, and never shows an engine half of one."""
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    if not path.exists() or path.read_bytes() != data:
        path.parent.mkdir(parents=True, exist_ok=True)
        part = path.with_suffix(f".{os.getpid()}")
        part.write_bytes(data)
        part.replace(path)


@dataclass(frozen=True)
class Family:
    name: str
    title: str
    config: Json
    flags: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    # Those beside the config and the shared tokenizer.
    files: Callable[[], Files] = dict
    features: Features = field(default_factory=Features)
    # A pattern for the line of vLLM's log that shows that the engine is what the title says.
    evidence: str = ""

    def args(self) -> list[str]:
        """Writes the model, and returns the arguments of `vllm serve`."""
        for name, content in {**_tokenizer(), "config.json": self.config, **self.files()}.items():
            _write(FOLDER / self.name / name, content)
        served = ["--served-model-name", "m", "--load-format", "dummy", "--max-num-seqs", str(MAX_SEQS)]
        return [str(FOLDER / self.name), *served, *PROBE, *self.flags]

    def engine(
        self, folder: Path, *, agent: Literal["run", "sidecar"] | None = "run", **options: Any
    ) -> Engine:
        """It keeps the compile caches of earlier starts. Like a first pod, it has no records of kernels."""
        root = CACHE / "gpu/state/families"
        shutil.rmtree(root / "glowplug", ignore_errors=True)
        env = {"VLLM_CACHE_ROOT": str(root), **self.env}
        return Engine(folder, "gpu", self.args(), agent=agent, env=env, **options)

    def serve_users(self, engine: Engine, seed: int = 0) -> Change:
        """Sends varied traffic, and returns what the probe counted. Raises if the row shows nothing."""
        accepted = _accepted_drafts(engine)
        with counting(engine) as change:
            traffic.varied(engine.url, self.features, seed)
        if not re.search(self.evidence, engine.log):
            raise RuntimeError(f"vLLM's log has no line like `{self.evidence}`.")
        if self.features.speculation and _accepted_drafts(engine) == accepted:
            raise RuntimeError("vLLM accepted no draft token.")
        return change


def _accepted_drafts(engine: Engine) -> list[str]:
    return re.findall(r"\nvllm:spec_decode_num_accepted_tokens_total.*", fetch(f"{engine.url}/metrics")[1])


def _speculation(method: str, **fields: Any) -> list[str]:
    return ["--speculative-config", json.dumps({"method": method, "num_speculative_tokens": 3, **fields})]


# vLLM's default on Hopper is FlashInfer's MoE, which needs files from the network.
_TRITON_MOE = ["--moe-backend", "triton"]
_THINKING = json.dumps({"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"})
_LORA = ["--enable-lora", "--max-loras", "2"]

_ALL = [
    Family(
        "dense",
        "Dense",
        configs.QWEN3,
        ["--enable-prompt-embeds", "--reasoning-config", _THINKING],
        features=Features(thinking=True, embedding_width=configs.QWEN3["hidden_size"]),
    ),
    Family(
        "moe",
        "MoE with a tuned table",
        configs.QWEN3_MOE,
        _TRITON_MOE,
        evidence=r"Using configuration from \S+E=128,N=384,device_name=NVIDIA_H100_80GB_HBM3\.json",
    ),
    Family(
        "fp8",
        "Block FP8 with tuned tables",
        configs.BLOCK_FP8,
        ["--linear-backend", "triton"],
        env={"VLLM_USE_DEEP_GEMM": "0"},
        evidence=r"Using configuration from \S+H100\S+ for W8A8 Block FP8 kernel",
    ),
    Family("gdn", "GDN hybrid", configs.QWEN3_NEXT, [*_TRITON_MOE, "--gdn-prefill-backend", "triton"]),
    Family("mamba2", "Mamba2 hybrid", configs.NEMOTRON_H),
    Family("mla", "MLA", configs.DEEPSEEK_V2, _TRITON_MOE, evidence=r"attention .* \w+_MLA "),
    # vLLM compiles this backend's kernels for each context length as it starts, and launches few of them.
    Family(
        "mla-triton",
        "MLA on Triton's attention",
        configs.DEEPSEEK_V2,
        [*_TRITON_MOE, "--attention-backend", "TRITON_MLA"],
        evidence=r"attention .* TRITON_MLA ",
    ),
    Family("sliding-window", "Sliding window", configs.GEMMA3),
    Family(
        "lora",
        "LoRA",
        configs.QWEN3,
        [*_LORA, "--lora-modules", f"narrow={FOLDER / 'lora/narrow'}"],
        files=_lora_files,
        features=Features(adapters=["narrow"]),
    ),
    Family(
        "lora-later",
        "LoRA, loaded after Ready",
        configs.QWEN3,
        _LORA,
        env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"},
        files=_lora_files,
        features=Features(later_adapters=[FOLDER / "lora-later/narrow", FOLDER / "lora-later/wide"]),
    ),
    Family(
        "ngram",
        "N-gram speculation",
        configs.QWEN3,
        _speculation("ngram", prompt_lookup_min=2, prompt_lookup_max=4),
        features=Features(speculation=True),
    ),
    Family(
        "eagle",
        "EAGLE speculation",
        configs.QWEN3,
        _speculation("eagle", model=str(FOLDER / "eagle/draft")),
        files=lambda: {"draft/config.json": configs.EAGLE_HEAD},
        features=Features(speculation=True),
    ),
    Family(
        "vision",
        "Vision",
        configs.QWEN3_VL,
        ["--limit-mm-per-prompt", '{"video": 0}'],
        files=_vision_files,
        features=Features(images=True),
    ),
]
FAMILIES = {family.name: family for family in _ALL}
