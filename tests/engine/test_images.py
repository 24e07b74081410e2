"""A model that takes images, on the pretend GPU: a small LLaVA round the rig's Llama."""

import json

import pytest

from glowplug_agent.engine.requests import image
from tests.rigs.engine import PROBE, Engine, steps_of
from tests.rigs.paths import MODELS

IMAGE_TOKEN = 128256
TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


def write_llava(folder):
    def read(name):
        return json.loads((MODELS / "llama" / name).read_text())

    tokenizer = read("tokenizer.json")
    tokenizer["added_tokens"].append(
        tokenizer["added_tokens"][-1] | {"id": IMAGE_TOKEN, "content": "<image>"}
    )
    vision = {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14, "num_hidden_layers": 2}
    files = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": read("tokenizer_config.json") | {"chat_template": TEMPLATE},
        "config.json": {
            "architectures": ["LlavaForConditionalGeneration"],
            "model_type": "llava",
            "torch_dtype": "bfloat16",
            "image_token_index": IMAGE_TOKEN,
            "text_config": read("config.json") | {"vocab_size": IMAGE_TOKEN + 64},
            "vision_config": vision,
        },
        "preprocessor_config.json": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 336},
            "crop_size": {"height": 336, "width": 336},
        },
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "patch_size": 14,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_rig")
def test_first_image_after_ready_compiles_and_allocates_nothing(tmp_path):
    args = [
        write_llava(tmp_path / "llava"),
        "--load-format",
        "dummy",
        "--enforce-eager",
        "--max-num-seqs",
        "32",
    ]
    with Engine(tmp_path, "gpu", args + PROBE, warmup={"skip": ["logprob-token-ids"]}) as engine:
        status = engine.wait_phase("Warm")
        assert (steps_of(status)["images"]["requests"], status["warnings"]) == (2, [])
        before = engine.probe()
        question = {"messages": [{"role": "user", "content": image(500, 300)}], "max_tokens": 2}
        assert engine.post("/v1/chat/completions", question)["usage"]["prompt_tokens"] > 576
        after = engine.probe()
        assert (after["allocs"], after["compiles"]) == (before["allocs"], before["compiles"])
