"""Of a ConfigMap, a pod gets only the requests and the files that the resource lists."""

import pytest

from glowplug_agent.api.errors import InputError
from tests.unit.operator.specs import template


def mounted(files, requests=()):
    source = {"configMapKeyRef": {"name": "warm", "key": "lines"}, "files": files}
    volumes = template(warmup={"requestsFrom": source, "requests": list(requests)})["spec"]["volumes"]
    return next(volume for volume in volumes if volume["name"] == "glowplug-requests")["configMap"]["items"]


def test_listed_files_are_mounted_beside_the_requests_once():
    requests = {"key": "lines", "path": "requests.jsonl"}
    assert mounted(None) == [requests]
    assert mounted(["a.wav", "a.wav"]) == [requests, {"key": "a.wav", "path": "a.wav"}]


def test_file_that_would_hide_the_requests_is_refused():
    with pytest.raises(InputError, match="List only other keys"):
        mounted(["requests.jsonl"])


def test_inline_request_names_only_a_listed_file():
    request = {"path": "/a", "body": {}, "file": {"name": "a.wav"}}
    assert mounted(["a.wav"], [request])
    with pytest.raises(InputError, match=r"spec\.warmup\.requests\[0\]\.file: has no `content`"):
        mounted(["b.wav"], [request])
