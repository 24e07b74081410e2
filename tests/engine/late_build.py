"""A worker extension for test_compilers.py."""

from pathlib import Path


class LateBuild:
    def build_packbits(self, workspace):
        """Has FlashInfer build its small `quantization` module, which vLLM never uses, from nothing."""
        import flashinfer
        import torch
        from flashinfer.jit import env

        env.FLASHINFER_JIT_DIR = Path(workspace)
        flashinfer.packbits(torch.empty(8, dtype=torch.bool, device=self.device))
