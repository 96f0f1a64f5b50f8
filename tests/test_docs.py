"""The code that the README, the docs and the examples show is run, and what they link to exists."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXAMPLE_STEPS = "512"


def name(path):
    return path.name


def run(script, *arguments):
    """In a process of its own, as a user would: pages register environments, start workers and define classes."""
    command = [sys.executable, str(script), *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-6000:]}"


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=name)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path_factory):
    text, code = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):  # each at its own line, so that a traceback points into the page
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    script = tmp_path_factory.mktemp("page") / f"page_{page.stem}.py"
    script.write_text(code, "utf-8")
    run(script)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=name)
def test_an_example_runs(script):
    run(script, "--steps", EXAMPLE_STEPS)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_page_of_settings_is_current():
    script = runpy.run_path(str(ROOT / "docs/settings_page.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "Run `python docs/settings_page.py`."
