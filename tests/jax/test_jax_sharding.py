"""JAX fixes its count of devices when it starts, so these tests have a process of their own."""

from pathlib import Path

import child
import pytest

pytest.importorskip("jax")


def test_programs_on_four_devices(request):
    arguments = [str(Path(__file__).with_name("sharded_programs.py")), "-q", "--tb=short", "-p", "no:cacheprovider"]
    arguments += ["--slow"] * request.config.getoption("--slow")
    code = f"import pytest; raise SystemExit(pytest.main({arguments!r}))"
    assert " passed" in child.run(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=4)
