import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from glowplug_cli import render
from glowplug_cli.check import server
from glowplug_cli.main import main, with_command
from glowplug_plugin import __version__
from tests.rigs.engine import GLOWPLUG

SHOWN = [name for name, command in main.commands.items() if not command.hidden]


def run(*args, **env):
    return CliRunner().invoke(main, args, prog_name="glowplug", env=env)


def packages_after(code):
    """What a fresh interpreter has imported, beside the standard library and what it starts with."""
    tops = "{name.partition('.')[0] for name in sys.modules}"
    script = f"import sys\nbefore = {tops}\n{code}\nprint(*{tops} - before - sys.stdlib_module_names)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


def test_help_imports_no_library_but_click():
    code = "from glowplug_cli.main import main\n"
    code += (
        "for words in [[], *([name] for name in main.commands)]: main([*words, '-h'], standalone_mode=False)"
    )
    assert packages_after(code) == {
        "click",
        "glowplug_agent",
        "glowplug_cli",
        "glowplug_operator",
        "glowplug_plugin",
    }


def test_the_sidecar_imports_nothing_that_only_other_commands_need():
    code = "from glowplug_cli.main import main\nimport os\nos.environ.pop('GLOWPLUG_DIR', 0)\n"
    code += "try: main(['agent'])\nexcept SystemExit: pass"
    packages = packages_after(code)
    assert "aiohttp" in packages
    assert not packages & {"jinja2", "kopf", "kubernetes", "rich", "ruamel"}


@pytest.mark.parametrize("name", ["", *SHOWN])
def test_help_has_examples_whose_options_exist(name):
    text = run(*name.split(), "--help").stdout
    examples = re.findall(r"glowplug (\w[^|#)>\n]*)", text.partition("Examples:")[2].partition("\n\n")[0])
    assert examples
    for example in examples:
        command, *args = shlex.split(example.rstrip("\\"))
        main.commands[command].make_context(command, args)


def test_the_list_of_commands_is_not_cut_short_at_80_columns():
    assert "..." not in run("--help", COLUMNS="80").stdout.partition("Commands:")[2]


def test_version():
    assert run("--version").stdout == f"glowplug, version {__version__}\n"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--verbose"], "See `glowplug --help`."),
        (["stats"], "'status'"),
        (["check"], "Missing argument 'URL'. See `glowplug check --help`."),
        (["status", "-o", "yaml"], "'json'"),
        (["status", "-n", "a/b"], "bare name"),
        (["repair"], "Missing argument 'NAME'"),
        (["repair", "m", "--action", "Reboot"], "'rewarm', 'restart', 'replace'"),
        (["repair", "m", "--pod", "a@b"], "bare name"),
        (["repair", "m", "--pod", "a", "--all"], "not both"),
        (["rollback", "m", "--timeout", "soon"], "such as 90, 90s, 10m or 1h"),
        (["completion"], "bash, zsh, fish"),
        (["run", "--port", "0", "--", "true"], "See `glowplug run --help`."),
    ],
)
def test_a_usage_error_is_one_line(args, words):
    result = run(*args)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert words in result.stderr


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_a_bug_is_one_line_without_its_text_and_is_not_taken_for_cold(monkeypatch):
    monkeypatch.setattr(render, "render_file", raising(KeyError("hunter2")))
    monkeypatch.setattr(server, "address_of", raising(KeyError("hunter2")))
    for command, code in (("render", 1), ("check", 2)):
        result = run(command, "x")
        assert (result.exit_code, result.output.count("\n")) == (code, 1)
        assert "GLOWPLUG_TRACEBACK=1" in result.stderr
        assert "hunter2" not in result.stderr
    assert isinstance(run("render", "x", GLOWPLUG_TRACEBACK="1").exception, KeyError)


def test_an_interrupted_check_is_not_taken_for_cold(monkeypatch):
    monkeypatch.setattr(server, "address_of", raising(KeyboardInterrupt()))
    assert run("check", "x").exit_code == 130


def test_bash_completes_commands_and_choices():
    script = """eval "$(glowplug completion bash)"
    COMP_WORDS=(glowplug st) COMP_CWORD=1; _glowplug_completion glowplug
    COMP_WORDS=(glowplug status -o j) COMP_CWORD=3; _glowplug_completion glowplug; echo "${COMPREPLY[@]}" """
    env = {"PATH": f"{Path(GLOWPLUG).parent}:/usr/bin:/bin"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True) == "status json\n"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("", "status"),
        ("llama -A", "status llama -A"),
        ("status llama", "status llama"),
        ("-n prod status llama", "status -n prod llama"),
        ("-n status", "status -n status"),
        ("-n prod repair llama --pod status", "repair -n prod llama --pod status"),
        ("--context rollback -n prod rollback llama", "rollback --context rollback -n prod llama"),
        ("-n prod status repair", "status -n prod repair"),
        ("check URL", "check URL"),
        ("--version", "--version"),
    ],
)
def test_the_kubectl_plugin_is_status_unless_it_is_given_a_command(typed, meant):
    assert with_command(typed.split()) == meant.split()
