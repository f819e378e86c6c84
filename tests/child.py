"""Runs code in a new interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

PRELUDE = "import numpy as np, polyops\nfrom polyops import ops\n"


def start(code, prefix=(), **environment):
    path = os.pathsep.join([str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")])
    variables = {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in environment.items()}}
    command = [*prefix, sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    """What it printed, once it has succeeded."""
    output, errors = process.communicate(timeout=500)
    assert process.returncode == 0, output + errors
    return output.strip()


def run(code, **environment):
    return finish(start(code, **environment))
