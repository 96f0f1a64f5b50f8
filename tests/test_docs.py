"""The code that the README, the docs and the examples show is run, and what they link to exists."""

import re
import runpy
from pathlib import Path

import pytest
from script_server import run_afresh, script_server

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXAMPLE_STEPS = "512"


def name(path):
    return path.name


@pytest.fixture(scope="module")
def run():
    """Runs a script in a process of its own: pages register environments, start workers and define classes."""
    with script_server() as run_script:
        yield run_script


def test_a_script_that_fails_is_noticed(run):
    Path("script.py").write_text("import sys\nprint(__name__, sys.argv[1:])\n1 / 0")
    status, printed = run("script.py", "--steps")
    assert status == 1
    assert "__main__ ['--steps']" in printed
    assert "ZeroDivisionError" in printed


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=name)
def test_the_python_blocks_of_a_page_run_in_order(page, run, tmp_path_factory):
    text, code = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):  # each at its own line, so that a traceback points into the page
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    script = tmp_path_factory.mktemp("page") / f"page_{page.stem}.py"
    script.write_text(code, "utf-8")
    status, printed = run_afresh(script) if page.name == "README.md" else run(script)
    assert status == 0, printed[-8000:]


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=name)
def test_an_example_runs(script, run):
    status, printed = run(script, "--steps", EXAMPLE_STEPS)
    assert status == 0, printed[-8000:]


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_page_of_settings_is_current():
    script = runpy.run_path(str(ROOT / "docs/settings_page.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "Run `python docs/settings_page.py`."
