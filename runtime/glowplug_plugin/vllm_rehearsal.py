"""Calls vLLM's sampler functions with tensors that have no memory, to learn which kernels they would launch.

Only the kernel builder's process uses it. A variant that is missed here is built by the warm-up's sweeps.
"""

import itertools
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

# Top-p has other kernels for each power of two up to 64 rows, and above that.
ROWS = (1, 2, 4, 8, 16, 32, 64, 200)
# The `logprob-token-ids` sweep goes as far.
MAX_PAIRED_LOGPROBS = 20


def _empty(*shape: int, dtype: Any) -> Any:
    return torch.empty(shape, dtype=dtype, device="cuda:0")


def top_k_and_top_p(sampler: dict[str, Any]) -> None:
    from vllm.v1.sample.ops import topk_topp_triton as ops

    ops.num_compute_units = lambda *_: sampler["processors"]
    with FakeTensorMode():
        for rows in sorted({min(rows, sampler["max_num_seqs"]) for rows in ROWS}):
            logits = _empty(rows, sampler["vocab_size"], dtype=torch.float32)
            k, p = _empty(rows, dtype=torch.int32), _empty(rows, dtype=torch.float32)
            for cuts in ((None, p), (k, None), (k, p)):
                ops.apply_top_k_top_p_triton(logits, *cuts)


def logprob_token_ids(sampler: dict[str, Any]) -> None:
    from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS as MOST
    from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

    allowed = sampler["max_logprobs"]
    counts = range((MAX_PAIRED_LOGPROBS if allowed < 0 else min(allowed, MAX_PAIRED_LOGPROBS)) + 1)
    # A row is padded to a power of two, and Triton tells apart a stride that is a multiple of 16.
    widths = sorted({2**power - less for power in range(MOST.bit_length()) for less in (0, 1)} - {0})
    with FakeTensorMode():
        logits = _empty(1, sampler["vocab_size"], dtype=getattr(torch, sampler["dtype"]))
        sampled, rows = _empty(1, dtype=torch.int64), _empty(1, dtype=torch.int64)
        state = SimpleNamespace(
            num_token_ids=SimpleNamespace(gpu=_empty(1, dtype=torch.int32)),
            token_ids=SimpleNamespace(gpu=_empty(1, MOST, dtype=torch.int32)),
        )
        # The sweep starts at the other end, so the two meet in the middle if it does not find all done.
        for count, width in itertools.product(reversed(counts), widths):
            compute_topk_scores(
                logits,
                count,
                sampled,
                logprob_token_ids_state=state,
                expanded_idx_mapping=rows,
                max_per_req_token_ids=width,
            )


# By the name of the warm-up step that needs the kernels.
REHEARSALS = {"sampler-kernels": top_k_and_top_p, "logprob-token-ids": logprob_token_ids}
