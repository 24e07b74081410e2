"""To renew a golden file: glowplug render --agent-image agent:1 examples/NAME >golden/NAME"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from glowplug_cli.main import main
from tests.rigs.paths import REPO
from tests.unit.operator.specs import document


def render(text):
    return CliRunner().invoke(main, ["render", "-"], input=text, catch_exceptions=False)


@pytest.mark.parametrize("example", sorted((REPO / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_example_renders_as_its_golden_file(example):
    result = CliRunner().invoke(main, ["render", "--agent-image", "agent:1", str(example)])
    assert result.output == (Path(__file__).with_name("golden") / example.name).read_text()


def test_list_of_resources_renders_in_order():
    listing = {"apiVersion": "v1", "kind": "List", "items": [document("a"), document("b")]}
    objects = yaml.safe_load_all(render(json.dumps(listing)).stdout)
    assert [each["kind"][0] + each["metadata"]["name"] for each in objects] == [
        "Da",
        "Sa",
        "Pa",
        "Db",
        "Sb",
        "Pb",
    ]


def test_warning_stays_out_of_the_manifests():
    result = render(json.dumps(document(args=["--config=a.yaml"])))
    assert result.exit_code == 0
    assert result.stderr.startswith("Warning: -, m: spec.args[0]: ")
    assert len(list(yaml.safe_load_all(result.stdout))) == 3


@pytest.mark.parametrize("word", ["y", "N", "1e3", "0o17", "08", "on", "64"])
def test_text_that_kubernetes_would_read_as_something_else_is_quoted(word):
    assert f"- '{word}'\n" in render(json.dumps(document(args=[word]))).stdout


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no VLLMDeployment"),
        ("kind: Secret", "holds no VLLMDeployment"),
        ("just words", "document 1: not a Kubernetes object"),
        ("a: [", "line 1"),
        (json.dumps(document() | {"kind": "VllmDeployment"}), "should be VLLMDeployment"),
        (json.dumps(document() | {"apiVersion": "v1"}), "should be glowplug.dev/v1alpha1"),
        (json.dumps(document(args=[0.9])), "put it in quotes"),
        (yaml.dump(document(gpus=float("inf"))), "JSON cannot"),
    ],
)
def test_bad_input_gives_one_line_and_no_manifest(text, words):
    result = render(text)
    assert (result.exit_code, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("field", "start"),
    [
        ("gpus: many", "line 7, m: spec.gpus: "),
        ("args: [--port=9480]", "line 7, m: spec.args: "),
        ("podTemplate:\n    spec:\n      volumes: 1", "line 9, m: spec.podTemplate.spec.volumes: "),
    ],
)
def test_error_names_the_line_of_its_field(field, start):
    head = "apiVersion: glowplug.dev/v1alpha1\nkind: VLLMDeployment\nmetadata: {name: m}\n"
    assert start in render(f"{head}spec:\n  model: a/m\n  image: vllm:1\n  {field}\n").stderr


def test_command_line_imports_nothing_heavy_until_a_command_runs():
    code = "import sys, glowplug_cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"kopf", "kubernetes", "pydantic", "aiohttp"} & set(loaded.split())


@pytest.mark.parametrize("content", [None, "", "users: [{token: hunter22"])
def test_operator_with_no_usable_kubeconfig_says_so_in_one_line(tmp_path, content):
    if content is not None:
        (tmp_path / "config").write_text(content)
    command = [Path(sys.executable).with_name("glowplug"), "operator"]
    result = subprocess.run(command, env={"KUBECONFIG": tmp_path / "config"}, capture_output=True, text=True)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert "Set KUBECONFIG" in line
    assert "hunter22" not in line
