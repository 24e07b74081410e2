"""Test-only vLLM plugin: supplies the values that skipped kernels would have written.

The pretend GPU returns zeros, which vLLM reads as "no token sampled" for ever.
"""

import numpy as np


def register():
    import torch
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    # There is no pretend cuDNN. Without it torch does a vision model's convolution through cuBLAS.
    torch.backends.cudnn.enabled = False

    init_device = WorkerWrapperBase.init_device

    def wrapped(self):
        init_device(self)
        _patch(self.worker.model_runner)
        if self.worker.model_config.enable_sleep_mode:
            _redirect_sleep_copies()
        if self.worker.lora_config:
            _count_adapters_on_the_host()

    WorkerWrapperBase.init_device = wrapped


def _redirect_sleep_copies():
    """Sleep mode opens the real runtime by path, which LD_PRELOAD cannot reach. "" means the global scope."""
    from vllm.device_allocator import cumem

    cumem.libcudart = cumem.CudaRTLibrary("")


def _count_adapters_on_the_host():
    """vLLM asks the GPU whether a step has adapters. Zeros say yes, so the LoRA kernels would always run."""
    import torch
    from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

    update_metadata = PunicaWrapperGPU.update_metadata

    def wrapped(self, mapping, lora_index_to_id, *args, **kwargs):
        update_metadata(self, mapping, lora_index_to_id, *args, **kwargs)
        slots = {lora_id: slot for slot, lora_id in enumerate(lora_index_to_id)}
        for metadata, ids in [
            (self.token_mapping_meta, mapping.index_mapping),
            (self.prompt_mapping_meta, mapping.prompt_mapping),
        ]:
            metadata.prepare_tensors(torch.tensor([slots[id_] if id_ > 0 else -1 for id_ in ids]))

    PunicaWrapperGPU.update_metadata = wrapped


def _patch(runner):
    sample_tokens = runner.sample_tokens
    rng = np.random.default_rng(0)

    def wrapped(grammar):
        state = runner.execute_model_state
        output = sample_tokens(grammar)
        if state is None or not hasattr(output, "num_sampled_tokens_np"):
            return output
        batch = state.input_batch
        # One token for each request, except those still in the middle of their prompt.
        seen = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
        output.num_sampled_tokens_np[:] = seen >= batch.prefill_len_np
        if batch.num_draft_tokens_per_req is not None:
            _accept_drafts(output, batch.num_draft_tokens_per_req, rng)
        if grammar is not None:
            _obey_grammar(output, batch, grammar)
        return output

    runner.sample_tokens = wrapped


def _accept_drafts(output, drafts, rng):
    """Every draft slot is taken as filled, and a random number of them as right."""
    output.num_sampled_tokens_np *= 1 + rng.integers(drafts + 1)
    if output.num_drafted_tokens_per_req_np is not None:
        output.num_drafted_tokens_per_req_np[:] = drafts
        output.num_verified_tokens_per_req_np[:] = drafts


def _obey_grammar(output, batch, grammar):
    """The token is 0, or under a grammar the lowest one that it allows. No draft is accepted there."""
    ids = grammar.structured_output_request_ids
    # With speculation a request has a mask for each draft position too. Its first is for the next token.
    masks = grammar.grammar_bitmask[:: len(grammar.grammar_bitmask) // len(ids)]
    for req_id, mask in zip(ids, masks, strict=True):
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
        row, token = batch.req_ids.index(req_id), int(allowed.argmax())
        output.sampled_token_ids[row, 0] = token
        output.num_sampled_tokens_np[row] = min(output.num_sampled_tokens_np[row], 1)
        if output.logprobs_tensors is not None:
            output.logprobs_tensors.logprob_token_ids[batch.cu_num_logits_np[row], 0] = token
