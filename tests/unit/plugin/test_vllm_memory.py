"""The encoder cache's size, with stand-in tensors. tests/engine/test_filling_caches.py has real ones."""

from types import SimpleNamespace as Fake

import pytest

from glowplug_plugin import vllm_memory

TOKEN_BYTES = 8


class Output:
    """`tokens` rows, of a storage that holds `batch` rows."""

    def __init__(self, address, tokens, batch=None):
        self.nbytes = tokens * TOKEN_BYTES
        self._storage = Fake(data_ptr=lambda: address, nbytes=lambda: (batch or tokens) * TOKEN_BYTES)

    def __len__(self):
        return self.nbytes // TOKEN_BYTES

    def untyped_storage(self):
        return self._storage


def read(outputs, during=lambda: None, device="cuda", wrap=lambda outputs: Fake(encoder_outputs=outputs)):
    config = Fake(scheduler_config=Fake(encoder_cache_size=100), model_config=Fake(max_model_len=50))
    runner = Fake(device=Fake(type=device), encoder_cache=wrap(outputs))
    caches = vllm_memory.WorkerCaches(Fake(model_runner=runner, vllm_config=config))
    caches.before_sample()
    during()
    return caches.after_sample()


@pytest.mark.parametrize("wrap", [dict, lambda outputs: Fake(encoder_outputs=outputs)], ids=["old", "new"])
def test_views_of_one_batch_count_as_the_whole_batch_once(wrap):
    outputs = {"a": Output(1, 10, batch=30), "b": Output(1, 10, batch=30)}
    assert read(outputs, wrap=wrap)["device_bytes"] == 30 * TOKEN_BYTES


def test_outputs_that_come_or_go_during_a_sample_are_left_in_it():
    outputs = {"stays": Output(1, 10), "goes": Output(2, 20)}
    assert read(outputs, lambda: outputs.update(goes=Output(3, 40)))["device_bytes"] == 10 * TOKEN_BYTES


def test_cache_that_outgrows_its_bound_is_accounted_for_only_up_to_it():
    outputs = {number: Output(number, 10) for number in range(500)}
    assert read(outputs)["device_bytes"] == vllm_memory.VIEW_FACTOR * 100 * TOKEN_BYTES


def test_on_a_cpu_the_outputs_are_host_memory():
    assert read({"a": Output(1, 10)}, device="cpu") == {"host_bytes": 80, "host_capacity_bytes": 1600}
