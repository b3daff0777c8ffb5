"""Runs Python programs in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parent.parent.parent
_PRELUDE = "import logging, os, sys, numpy as np, ck_py as ck\n"


def start(program, *, root=ROOT, options=None, **environment):
    paths = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    settings = {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PRELUDE + dedent(program)],
        env=os.environ | {"PYTHONPATH": paths} | settings,
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | (options or {}),
    )


def finish(process):
    """Its output and its errors, once it has succeeded."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip(), errors


def run(program, **environment):
    return finish(start(program, **environment))
