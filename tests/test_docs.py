"""The examples in the README, the docs and the docstrings run, and give what they say."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import child
import numpy as np
import pytest
from registry_support import isolated_registry  # noqa: F401

import polyops
from polyops import ops

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text, namespace = page.read_text(), {"__name__": page.stem}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, str(page), "exec"), namespace)
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text):
        assert (page.parent / target).exists()


def test_the_worked_op_agrees_with_its_reference(tmp_path):
    op, reference = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/architecture.md").read_text(), re.S | re.M)
    code = f"""{op}
from polyops.testing import parity, reference
exec({reference!r}, vars(reference))
for op in (L1_NORMALIZE, GRADIENT):
    setattr(ops, op.name, op.function)
    print(parity.check_op(op.name, "cpu", "numba", "float32", [((5, 100), -1)]))
"""
    assert all(int(count) > 0 for count in child.run(code, POLYOPS_CACHE_DIR=tmp_path).split())


@pytest.mark.parametrize("name", ["", ".ops", ".layers", ".scipy", ".torch", ".transformers", ".testing"])
def test_every_public_function_has_an_example_that_runs(name):
    if name == ".torch":
        pytest.importorskip("torch")
    module, runner = importlib.import_module(f"polyops{name}"), doctest.DocTestRunner()
    for public in module.__all__:
        member = getattr(module, public)
        if inspect.ismodule(member) or (inspect.isclass(member) and issubclass(member, Exception)):
            continue
        names = {"np": np, "polyops": polyops, "ops": ops}
        examples = doctest.DocTestParser().get_doctest(inspect.getdoc(member), names, public, None, None)
        assert examples.examples, f"{public} has no example"
        assert not runner.run(examples).failed
