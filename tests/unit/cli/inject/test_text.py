"""What inject does to a file's text, on its own and under Helm."""

import difflib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.rigs.paths import REPO, RIGS
from tests.unit.cli.inject import manifests as m

EXAMPLES = REPO / "examples/adopting"
PLAIN = (EXAMPLES / "deployment.yaml").read_bytes()
ANCHORED = b"""\
apiVersion: apps/v1
kind: Deployment
metadata: {name: m}
spec:
  template:
    metadata:
      labels: &labels
        app: m
    spec:
      containers:
      - &base
        name: server
        image: vllm/vllm-openai:v1
        env: &env
        - {name: A, value: b}
        readinessProbe: &probe
          tcpSocket: {port: 8000}  # the API
        livenessProbe: *probe
      - <<: *base
        name: helper
        image: nginx
      - {name: other, image: nginx, env: *env}
  selector:
    matchLabels: *labels
"""


def test_only_the_replaced_probe_leaves_the_file():
    lines = difflib.ndiff(PLAIN.decode().splitlines(), m.output(PLAIN).decode().splitlines())
    assert [line[1:].strip() for line in lines if line[0] == "-"] == ["path: /health", "port: 8000"]


def test_what_shares_an_anchor_with_the_engine_stays_as_it_was():
    result = m.run(ANCHORED)
    [before], [after] = m.load(ANCHORED), m.load(result.stdout_bytes)
    assert after["spec"]["selector"] == before["spec"]["selector"]
    assert m.pod_of(after)["containers"][1:] == m.pod_of(before)["containers"][1:]
    assert m.pod_of(after)["containers"][0]["livenessProbe"] == {"tcpSocket": {"port": 8000}}
    assert "in place of *base, *env, *labels, *probe" in result.stderr
    assert "# the API" in result.stdout
    assert m.output(result.stdout_bytes, "--remove") == ANCHORED


@pytest.mark.parametrize(
    "other",
    [
        b"kind: A\na: =\nb: 1\nb: 2\nc: !vault x\nd:\tx\ty\t# tabs\n",
        b"\xef\xbb\xbfkind: A\na: &x 1\nb: &x 2\n",
    ],
    ids=["oddities", "joined"],
)
def test_other_documents_pass_through_whatever_kubectl_would_take(other):
    assert m.output(PLAIN + b"---\n" + other) == m.output(PLAIN) + b"---\n" + other


def test_script_at_the_end_of_a_file_with_no_last_line_end_stays_the_same():
    text = yaml.dump(m.deployment(), sort_keys=False).replace("- acme/m\n", "- |\n          acme/m").encode()
    result = m.output(text)
    assert m.pod_of(m.load(result)[0])["containers"][0]["args"] == ["acme/m"]
    assert m.output(result, "--remove") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_file_keeps_its_encoding_and_its_byte_order_mark(encoding):
    text = "\ufeff# Grüße\n" + PLAIN.decode()
    expected = "\ufeff# Grüße\n" + m.output(PLAIN).decode()
    assert m.output(text.encode(encoding)) == expected.encode(encoding)


def test_json_objects_may_follow_one_another():
    one, other = (json.dumps(m.deployment(name=name), indent=2) + "\n" for name in "ab")
    assert m.output(one + other) == m.output(one) + m.output(other)


def with_defaults(value, key=""):
    """Some of what the API server fills in."""
    if isinstance(value, list):
        return [with_defaults(item, key) for item in value]
    if not isinstance(value, dict):
        return value
    defaults = {
        "httpGet": {"scheme": "HTTP"},
        "fieldRef": {"apiVersion": "v1"},
        "downwardAPI": {"defaultMode": 420},
        "ports": {"protocol": "TCP"},
        "initContainers": {"imagePullPolicy": "IfNotPresent"},
    }.get(key, {"successThreshold": 1} if key.endswith("Probe") else {})
    return defaults | {name: with_defaults(item, name) for name, item in value.items()}


def test_object_from_the_api_server_is_left_alone_by_inject_and_freed_by_remove():
    original = m.deployment(m.engine(readinessProbe={"tcpSocket": {"port": 8000}, "periodSeconds": 9}))
    stored = yaml.dump(with_defaults(m.injected(original))).encode()
    assert m.output(stored) == stored
    assert m.load(m.output(stored, "--remove")) == [original]


def test_edits_made_after_inject_outlast_remove():
    edited = m.injected(m.deployment(m.engine(env=[{"name": "PYTHONPATH", "value": "/a"}])))
    engine = m.pod_of(edited)["containers"][0]
    engine["env"][-1]["value"] += ":/b"
    engine["volumeMounts"].append({"name": "x", "mountPath": "/x"})
    env, mounts = [{"name": "PYTHONPATH", "value": "/a:/b"}], [{"name": "x", "mountPath": "/x"}]
    assert json.loads(m.output(edited, "--remove")) == m.deployment(m.engine(env=env, volumeMounts=mounts))
    engine["name"] = "renamed"
    assert "'server' was renamed" in m.refusal(edited, "--remove")


def test_change_outside_the_pod_template_restarts_no_pod():
    text = PLAIN.replace(b"readinessProbe:", b"readinessProbe:\n            initialDelaySeconds: 5")
    one, other = (m.load(m.output(each))[0] for each in (text, text.replace(b"replicas: 2", b"replicas: 30")))
    assert one["metadata"]["annotations"][m.LAYOUT] != other["metadata"]["annotations"][m.LAYOUT]
    assert one["spec"]["template"] == other["spec"]["template"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"", "holds no Kubernetes object"),
        ("a: b\n# Grüße".encode("latin-1"), "line 2: not UTF-8 text. Save the file as UTF-8."),
        (b"```yaml\n" + PLAIN, "line 1: a Markdown code fence"),
        (PLAIN.replace(b"kind: Deployment", "kind:\xa0Deployment".encode()), "line 4: a no-break space"),
        (PLAIN.replace(b"  replicas", b"\treplicas"), "line 8: a tab"),
        (PLAIN.replace(b"replicas: 2", b"replicas: {{ .Values.n }}"), "line 8: a key is not text"),
        (PLAIN.replace(b"- containerPort: 8000", b"- 8000"), "line 26, Deployment/chat: spec.template"),
        (b"a: " + b"[" * 5000, "more than 64 levels"),
        (
            b"a0: &a0 [x]\n"
            + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(40)),
            "aliases",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_is_refused_with_its_line_and_the_cause(text, words):
    assert words in m.refusal(text)


def test_damaged_record_is_refused():
    assert "is damaged" in m.refusal(m.output(PLAIN).replace(b'"drop"', b'"drip"'), "--remove")


def test_helm_runs_inject_as_its_post_renderer_and_shows_what_it_says(tmp_path):
    (tmp_path / "chart/templates").mkdir(parents=True)
    (tmp_path / "chart/Chart.yaml").write_text("{apiVersion: v2, name: chart, version: 1.0.0}")
    (tmp_path / "chart/templates/all.yaml").write_bytes(PLAIN)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {
        "HELM_DATA_HOME": str(tmp_path),
        "HELM_PLUGINS": str(tmp_path / "plugins"),
        "PATH": path,
    }

    def helm(*words):
        return subprocess.run([RIGS / "cluster/helm.sh", *words], env=env, capture_output=True, check=True)

    helm("plugin", "install", REPO / "helm-plugin")
    flag = f"--config={EXAMPLES / 'warmup.yaml'}"
    result = helm("template", tmp_path / "chart", "--post-renderer=glowplug", f"--post-renderer-args={flag}")
    assert m.load(result.stdout)[::-1] == m.load(m.output(PLAIN, flag))
    assert b"Deployment/chat gets the agent" in result.stderr
