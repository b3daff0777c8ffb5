"""The manual's Python snippets run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import backends

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_SNIPPET = re.compile(r"^(<!-- needs: gpu -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def _program(page, with_gpu):
    """The page with all but its snippets blanked, so that a traceback gives the page's lines."""
    text, program = page.read_text(), ""
    for snippet in _SNIPPET.finditer(text):
        if with_gpu or not snippet[1]:
            program += "\n" * (text.count("\n", 0, snippet.start(2)) - program.count("\n"))
            program += snippet[2]
    return program


def _runs():
    for page in filter(Path.exists, PAGES):
        on_cpu, on_gpu = _program(page, False), _program(page, True)
        if on_cpu:
            yield pytest.param(page, on_cpu, id=page.name)
        if on_gpu != on_cpu:
            yield pytest.param(page, on_gpu, id=f"gpu-{page.name}", marks=backends.marks("gpu"))


@pytest.mark.parametrize(("page", "program"), list(_runs()))
def test_the_snippets_run(page, program, tmp_path):
    script = tmp_path / f"{page.name}.py"
    script.write_text(program)
    (folder := tmp_path / "empty").mkdir()
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "CK_PY_HOST_TARGET": "cpu"}
    run = subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
