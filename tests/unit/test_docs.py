"""What the manual points to exists."""

import ast
import pkgutil
import re

import pytest

from tests.rigs.paths import REPO

PAGES = [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def sources(*folders):
    return [path.read_text() for folder in folders for path in (REPO / folder).rglob("*.py")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_every_link_and_make_target_leads_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    targets = re.findall(r"(?m)^([a-z0-9-]+):", (REPO / "Makefile").read_text())
    broken += [
        name for name in re.findall(r"(?m)(?:^|`)make ([a-z0-9-]+)", page.read_text()) if name not in targets
    ]
    assert broken == []


def test_readme_lists_every_page():
    paths = [page.relative_to(REPO) for page in PAGES[1:]]
    assert [path for path in paths if f"({path}" not in PAGES[0].read_text()] == []


def test_every_promise_names_tests_that_exist():
    named = set(re.findall(r"`(test_\w+)`", (REPO / "docs/reference/promises.md").read_text()))
    assert len(named) > 40
    assert named - set(re.findall(r"def (test_\w+)", "".join(sources("tests")))) == set()


def test_every_troubleshooting_heading_is_part_of_a_real_message():
    nodes = (node for text in sources("operator", "runtime") for node in ast.walk(ast.parse(text)))
    strings = "\n".join(n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
    headings = re.findall(r"(?m)^### `(.*)`$", (REPO / "docs/guides/troubleshooting.md").read_text())
    assert headings
    assert [heading for heading in headings if heading not in strings] == []


def test_the_python_on_offer_exists_and_its_example_runs():
    page = (REPO / "docs/reference/python.md").read_text()
    rows = re.findall(r"(?m)\| `(glowplug_[\w.]+)` \| (.*) \|$", page)
    offered = [f"{module}:{name}" for module, names in rows for name in re.findall(r"\w+", names)]
    assert len(offered) > 15
    assert all(map(pkgutil.resolve_name, offered))
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], made := {})
    assert made["budget"]["kind"] == "PodDisruptionBudget"


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_every_source_path_in_the_developers_pages_exists(page):
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", prose(REPO / "docs" / page)))
    files = [
        f"/{path.relative_to(REPO)}"
        for folder in ("operator", "runtime", "tests", "monitoring")
        for path in (REPO / folder).rglob("*.py")
    ] + [f"/{path.relative_to(REPO)}" for path in (REPO / "tests/rigs").rglob("*.sh")]
    assert named
    assert {name for name in named if not any(f"/{name}" in file for file in files)} == set()
