"""Run by test_filling_caches.py in the rig's own Python: the caches that its engine does not have."""

import uuid
from types import SimpleNamespace as Fake

import torch
import xgrammar
from vllm.config import MultiModalConfig
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights, PackedLoRALayerWeights
from vllm.lora.model_manager import AdapterLRUCache
from vllm.multimodal import cache
from vllm.multimodal.inputs import MultiModalKwargsItem

from glowplug_plugin import vllm_memory

MIB = 1 << 20
media = MultiModalConfig(mm_processor_cache_gb=4 / 1024, mm_shm_cache_buffer_name=uuid.uuid4().hex)
model = Fake(get_multimodal_config=lambda: media)


def held_by_server(processor_cache, items):
    for _ in range(items):
        processor_cache.get_and_update_item((MultiModalKwargsItem.dummy(MIB), []), uuid.uuid4().hex)
    sizes = vllm_memory.of_server(Fake(renderer=Fake(_mm_processor_cache=processor_cache)))
    processor_cache.close()
    return round(sizes["host_bytes"] / MIB), sizes["host_capacity_bytes"] // MIB


assert held_by_server(cache.MultiModalProcessorOnlyCache(model), 2) == (2, 4)
assert held_by_server(cache.MultiModalProcessorOnlyCache(model), 9) == (4, 4)
assert held_by_server(cache.LruKeyReplicatedSenderCache(model), 2) == (0, 0)
config = Fake(model_config=model, parallel_config=Fake(world_size=1))
assert held_by_server(cache.ShmObjectStoreSenderCache(config), 2) == (2, 4)

compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(["a", "b"]), cache_limit_bytes=MIB)
compiler.compile_regex("a+b")
sizes = vllm_memory.of_core(
    Fake(structured_output_manager=Fake(backends={"xgrammar": Fake(compiler=compiler)}))
)
assert 0 < sizes["host_bytes"] < sizes["host_capacity_bytes"] == MIB, sizes


def layer():
    return LoRALayerWeights("q", 1, 1, *(torch.empty(MIB, dtype=torch.uint8) for _ in "ab"))


adapters = AdapterLRUCache(3, lambda _: None)
adapters[1] = LoRAModel(1, 1, {"q": layer()})
adapters[2] = LoRAModel(2, 1, {"qkv": PackedLoRALayerWeights.pack([layer(), None, layer()])})
runner = Fake(
    device=torch.device("cuda"), lora_manager=Fake(_adapter_manager=Fake(_registered_adapters=adapters))
)
sizes = vllm_memory.WorkerCaches(Fake(model_runner=runner)).after_sample()
assert sizes == {"device_bytes": 0, "host_bytes": 6 * MIB, "host_capacity_bytes": 12 * MIB}, sizes
assert (list(adapters.order), adapters.stat().total) == ([1, 2], 0)
