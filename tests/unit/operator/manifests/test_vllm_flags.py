import pytest

from glowplug_operator.manifests import vllm_flags


@pytest.mark.parametrize(
    ("args", "chosen"),
    [
        ("--tensor-parallel-size 2", True),
        ("--tensor_parallel_size=2", True),
        ("--tensor-parallel 2", True),
        ("-tp=2", True),
        ("-pp 2", True),
        ("--data-parallel-size-local 2", True),
        ("--config /a.yaml", True),
        ("--enable-expert-parallel", False),
        ("-dcp 2", False),
        ("--config-format hf", False),
        ("--tokenizer tp --port 1", False),
    ],
)
def test_user_chooses_parallelism(args, chosen):
    assert vllm_flags.chooses_parallelism(args.split()) is chosen


@pytest.mark.parametrize(
    ("args", "port"),
    [
        ("--port 8200", 8200),
        ("--port=1 --port=2", 2),
        ("--port $(P)", 81),
        ("--port $(OTHER)", None),
        ("--port 70000", None),
        ("--port", None),
        ("--data-parallel-rpc-port 9", None),
    ],
)
def test_port(args, port):
    assert vllm_flags.port(args.split(), {"P": "81"}) == port


@pytest.mark.parametrize(
    ("item", "remedy"),
    [
        ("--config=/cfg/a.yaml", "two items"),
        ("--max-num-seqs 64", "`--max-num-seqs=VALUE`"),
        ("-tp 2", "`-tp=VALUE`"),
        ("--api-key hunter22", "`--api-key=VALUE`"),
        ("""'{"token": "hunter22"}'""", "Remove the inner pair"),
        ("""--speculative-config='{"method": "ngram"}'""", "Remove the inner pair"),
    ],
)
def test_suspect_item_is_named_with_its_remedy_and_without_its_value(item, remedy):
    [notice] = vllm_flags.suspects(["--enforce-eager", item])
    assert notice.message.startswith("spec.args[1]: ")
    assert remedy in notice.message
    assert "hunter22" not in notice.message


@pytest.mark.parametrize(
    "item",
    ["--config", '--speculative-config={"method": "ngram"}', '{"a": 1}', "--chat-template=a b", "a b", "-1"],
)
def test_sound_item_gives_no_warning(item):
    assert vllm_flags.suspects([item]) == []
