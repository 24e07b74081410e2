"""What a release let a program import is still there, at the same path and with the same parameters."""

import functools
import importlib
import inspect
import pickle
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

from glowplug_operator.controller import workqueue
from glowplug_plugin.moved import MOVED

RELEASED = [line.split() for file in Path(__file__).parent.glob("*.txt") for line in file.open()]


@pytest.fixture(autouse=True)
def torch(monkeypatch):
    """The plugin's allocator imports the engine's torch."""
    monkeypatch.setitem(sys.modules, "torch", ModuleType("torch"))


def problem(module, entry):
    path, _, listed = entry.rstrip(")").partition("(")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, module)
    if not hasattr(owner, name):
        is_field = owners and any(name in inspect.get_annotations(base) for base in owner.__mro__)
        return None if is_field else "is gone"
    if entry.endswith(")"):
        positional, _, keywords = (part.strip(",") for part in listed.partition("*"))
        now = dict(inspect.signature(getattr(owner, name)).parameters)
        now.pop("self", None)
        old = [each for each in f"{positional},{keywords}".split(",") if each]
        added = [each for each in now.values() if each.name not in old and "*" not in str(each)]
        if not ",".join(now).startswith(positional) or set(old) - set(now):
            return f"now takes {list(now)}"
        if any(each.default is each.empty for each in added):
            return "has a new parameter with no default"
    return None


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line[0])
def test_every_released_name_is_at_its_old_path(line):
    module = importlib.import_module(line[0])
    assert {entry: why for entry in line[1:] if (why := problem(module, entry))} == {}


def test_the_table_holds_only_released_names():
    released = {f"{module}:{name.partition('(')[0]}" for module, *names in RELEASED for name in names}
    released |= {line[0] for line in RELEASED} | {"glowplug_operator.cli:__version__"}
    # The commands were also attributes of the package `cli`, where they hid their own modules.
    assert {old for old in MOVED if old not in released and old.replace(":", ".") not in released} == set()


@pytest.mark.parametrize(
    "code",
    [
        "from glowplug_plugin.members import register",
        "from glowplug_agent import caretaker; caretaker.Caretaker.see_off",
        "from glowplug_agent.server import *; serving",
        "from glowplug_agent.launch import install_plugin; assert callable(install_plugin)",
        "import importlib as i, glowplug_plugin.channel as c; assert c.Member is not i.reload(c).Member",
        "from glowplug_agent import hangs; vars(hangs)['Hangs']; assert 'ASK_AT' in dir(hangs)",
        "import glowplug_operator.repair.fleet as fleet; fleet.TrialNeededError",
        "from glowplug_operator.repair import fleet; fleet.TrialNeededError",
        "import glowplug_operator.cli.check; from glowplug_operator.cli import check; check.params",
    ],
)
def test_an_old_path_works_as_a_programs_first_import(code):
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)


def test_an_old_name_is_the_new_object_and_can_be_patched_and_unpickled():
    assert pickle.loads(b"cglowplug_operator.controller\nnext_turn\n.") is workqueue.next_reconcile
    before = workqueue.SETTLE_SECONDS
    with mock.patch("glowplug_operator.controller.SETTLE_SECONDS", 7):
        assert workqueue.SETTLE_SECONDS == 7
    assert before == workqueue.SETTLE_SECONDS


def test_undoing_a_patch_at_an_old_path_puts_the_name_back():
    before = workqueue.next_reconcile
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("glowplug_operator.controller.next_turn", None)
        assert workqueue.next_reconcile is None
    assert workqueue.next_reconcile is before


def test_what_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("glowplug_operator.cli.nothing")
    assert not hasattr(importlib.import_module("glowplug_operator.controller"), "nothing")
