"""What the benchmarks share: the engine on a pretend or a real GPU, and their tables."""

import argparse
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from glowplug_agent.api.names import ORDER_FILE_ENV
from tests.rigs.engine import PROBE, Engine
from tests.rigs.paths import REPO, RIGS

OUT = REPO / "build/bench"


class Gpu:
    """A model of Llama-3.1-8B's shape with random weights, so that nothing is downloaded."""

    def __init__(self, description: str | None, pretend_layers: int, ways: Sequence[str] = ()) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--gpu", choices=["pretend", "real"], default="pretend")
        parser.add_argument("--layers", type=int, help=f"32, or {pretend_layers} on the pretend GPU")
        if ways:
            parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
        options = parser.parse_args()
        self.ways: Sequence[str] = options.ways if ways else ()
        options.layers = options.layers or (pretend_layers if options.gpu == "pretend" else 32)
        self._rig: Literal["gpu"] | None = "gpu" if options.gpu == "pretend" else None
        self.label = f"{options.gpu} GPU, {options.layers} layers"
        self.model = OUT / f"llama-{options.layers}"
        if self._rig:
            subprocess.run([RIGS / "gpu/install.sh"], check=True)
        self.python = [str(RIGS / "gpu/run.sh"), "python"] if self._rig else ["python3"]
        subprocess.run(
            [*self.python, RIGS / "gpu/make_model.py", self.model, str(options.layers)], check=True
        )

    def engine(self, folder: Path, *, glowplug: bool, triton: Path, orders: Path | None = None) -> Engine:
        """With `orders`, glowplug runs as a sidecar, and takes them from that file."""
        if not triton.exists():
            # Records would lead the plugin to the kernels of earlier runs.
            shutil.rmtree(OUT / "vllm/glowplug", ignore_errors=True)
        env = {"TRITON_CACHE_DIR": str(triton), "VLLM_CACHE_ROOT": str(OUT / "vllm")}
        env |= {ORDER_FILE_ENV: str(orders)} if orders else {}
        args = [str(self.model), "--served-model-name", "m", "--load-format", "dummy", *PROBE]
        agent: Literal["run", "sidecar"] = "sidecar" if orders else "run"
        return Engine(folder, self._rig, args, agent=agent if glowplug else None, env=env)


def publish(name: str, title: str, columns: Mapping[str, Mapping[str, str]]) -> None:
    """Prints a table with a column for each case, and writes it to build/bench/NAME.md."""
    rows = dict.fromkeys(row for column in columns.values() for row in column)
    lines = [f"| {title} | {' | '.join(columns)} |", "|---" + "|--:" * len(columns) + "|"]
    lines += (f"| {row} | {' | '.join(column.get(row, '') for column in columns.values())} |" for row in rows)
    OUT.mkdir(parents=True, exist_ok=True)
    (OUT / f"{name}.md").write_text("\n".join(lines) + "\n")
    print("", *lines, sep="\n", flush=True)
