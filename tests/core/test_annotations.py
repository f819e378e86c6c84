"""What a type checker sees of the public functions."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from typing import assert_type

import numpy as np

from polyops import DropoutMask, ops


class Tensor:
    shape: tuple[int, ...]


assert_type(ops.softmax(Tensor()), Tensor)
assert_type(ops.softmax([1.0, 2.0]), np.ndarray)
assert_type(ops.dropout(Tensor(), 0.5), tuple[Tensor, DropoutMask])
assert_type(ops.cross_entropy(Tensor(), [1], reduction="sum"), Tensor)
ops.cross_entropy(Tensor(), [1], reduction="average")  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_a_result_has_its_inputs_type_and_options_are_literals(tmp_path):
    pytest.importorskip("mypy")
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--config-file=",
        "--ignore-missing-imports",
        "--warn-unused-ignores",
        "--follow-imports=silent",
        "-c",
        PROGRAM,
    ]
    done = subprocess.run(
        [*command, "--cache-dir", tmp_path], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
