import pytest

from glowplug_agent.api import unwarmable


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("m --grpc --port 7070", "--grpc"),
        ("python3 -m vllm.entrypoints.grpc_server --model m", "vllm.entrypoints.grpc_server"),
        ("python3 /app/vllm/entrypoints/launchers/grpc_server.py", "vllm.entrypoints.grpc_server"),
        ("m --uds /secret.sock", "--uds"),
        ("m --ud=/secret.sock", "--uds"),
        ("m --ssl_certfile c --ssl_cert_reqs=2", "--ssl-cert-reqs"),
        ("m --config c.yaml --ssl-cert-reqs 0 --ssl-cert-reqs 2", "--ssl-cert-reqs"),
        ("m --jit-monitor-mode error", "--jit-monitor-mode=error"),
        ("/opt/vllm-rs render m", "vllm-rs render"),
        ("python -m vllm.entrypoints.api_server", "vllm.entrypoints.api_server"),
        ("/usr/bin/vllm launch render m", "vllm launch render"),
        ("vllm run-batch -i in.jsonl", "vllm run-batch"),
        ("python -m vllm.entrypoints.openai.run_batch", "vllm run-batch"),
    ],
)
def test_an_obstacle_is_named_without_its_value(command, flag):
    obstacle = unwarmable.find(command.split())
    assert obstacle.flag == flag
    assert "secret" not in repr(obstacle)


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve render --served-model-name run-batch",
        "python3 -m vllm.entrypoints.openai.api_server --model m",
        "m --grpc-port 7070",
        "m --uds=",
        "m --ssl-certfile c --ssl-cert-reqs 0",
        "m --ssl-certfile c --ssl-cert-reqs 2 --ssl-cert-reqs=1",
        "m --ssl-cert-reqs 2",
        "m --jit-monitor-mode=warn",
        "m --data-parallel-multi-port-external-lb",
        "vllm-rs serve render",
        "m --skip-tokenizer-init --tokens-only --return-sampling-mask --headless",
    ],
)
def test_a_server_that_can_be_warmed_has_no_obstacle(command):
    assert unwarmable.find(command.split()) is None
