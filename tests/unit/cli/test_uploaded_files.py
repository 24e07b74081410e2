"""A request's `file` is read from its `content`, or from beside the requests file, and from nowhere else."""

import json
import os

import pytest

from glowplug_agent.api.config import Warmup
from glowplug_agent.api.errors import InputError
from glowplug_agent.warmup import user_requests
from glowplug_agent.warmup.user_requests import load_requests


def load(folder, *files, body=None):
    lines = (json.dumps({"path": "/v1/audio/transcriptions", "body": body or {}, "file": f}) for f in files)
    (folder / "r.jsonl").write_text("\n".join(lines))
    return load_requests(Warmup(requests_file=str(folder / "r.jsonl")))


def test_file_is_its_content_or_else_the_one_beside_the_requests(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"\0\xff")
    found = load(tmp_path, {"name": "a.wav"}, {"name": "a.wav", "content": "YW\r\nJj\n"}, None)
    assert [request.file and request.file.content for request in found] == [b"\0\xff", b"abc", None]


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("a.wav", "file: should be a mapping, such as"),
        ({"content": "YQ=="}, "file.name: Field required"),
        *(({"name": name}, "file.name: should be a name") for name in ("../a", "/a", "a/b", "..", "a\n", "")),
        *(
            ({"name": "a", "content": content}, "file.content: should be what `base64 FILE` prints")
            for content in ("data:audio/wav;base64,YQ==", "YWJ", "é", "a.wav")
        ),
        ({"name": "a", "content": " "}, "file.content: is empty"),
        ({"name": "absent.wav"}, "file.name: absent.wav is not a file beside"),
        ({"name": "pipe"}, "file.name: pipe is not a file beside"),
        ({"name": "empty"}, "file.name: empty is empty"),
    ],
)
def test_bad_file_is_named_with_its_line_and_field(tmp_path, file, expected):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    with pytest.raises(InputError) as caught:
        load(tmp_path, file)
    assert str(caught.value).startswith(f"r.jsonl, line 1: {expected}")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"file": "@a.wav"}, "has a `file` too"),
        ({"a\nb": 1}, "printable names"),
        ({"a": "\ud800"}, "surrogate"),
    ],
)
def test_body_that_no_form_can_hold_is_refused(tmp_path, body, expected):
    with pytest.raises(InputError, match=expected):
        load(tmp_path, {"name": "a", "content": "YQ=="}, body=body)


def test_files_share_one_limit_and_each_counts_once(tmp_path, monkeypatch):
    monkeypatch.setattr(user_requests, "MAX_UPLOAD_BYTES", 5)
    for name in "ab":
        (tmp_path / name).write_bytes(b"123")
    assert len(load(tmp_path, {"name": "a"}, {"name": "a"})) == 2
    with pytest.raises(InputError, match=r"line 2: file\.name: b takes the files over their limit"):
        load(tmp_path, {"name": "a"}, {"name": "b"})


def test_no_file_is_read_from_the_agents_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("a")
    with pytest.raises(InputError, match=r"warmup\.requests\[0\]: file\.name: a has no `content`"):
        load_requests(Warmup(requests=[{"path": "/a", "body": {}, "file": {"name": "a"}}]))
