"""Older processors, missing packages, and the package as users install it."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import child
import pytest

ROOT = Path(__file__).parent.parent


def test_import_needs_no_compiler_and_no_gpu_package():
    heavy = {"numba", "llvmlite", "ml_dtypes", "cupy", "cuda", "torch", "jax", "dask", "scipy"}
    assert child.run(f"import sys; print({heavy} & set(sys.modules))") == "set()"


def test_the_self_check():
    output = child.run("import runpy; runpy.run_module('polyops', run_name='__main__')")
    assert "the usable backends agree" in output
    assert output.count("GB/s") + output.count("unusable: ") == 3


@pytest.mark.skipif(platform.machine() != "x86_64", reason="about x86's optional instructions")
def test_without_avx2_fma_or_f16c():
    code = """
        from polyops.testing import check_op
        for op, dtype in [("softmax", "float16"), ("cross_entropy", "float64"), ("dropout", "bfloat16")]:
            check_op(op, "cpu", "numba", dtype, [((3, 7, 197), -1)], options=[True])
        x = np.arange(2**16, dtype=np.uint16).view(np.float16)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(ops.sum_squares_grad(x, np.float32(0.75)), np.float16(np.float32(x) * 1.5))
        print("right")
    """
    assert child.run(code, NUMBA_CPU_NAME="generic") == "right"


WITHOUT = """
    import sys, warnings
    sys.modules[{!r}] = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        {}
    print(*(w.message for w in caught if w.category is polyops.FallbackWarning))
"""
ON_THE_HOST = "assert ops.softmax([0.0, 0.0], device='cuda')[0] == 0.5"


@pytest.mark.parametrize(("library", "needed"), [("jax", "JAX 0.10"), ("transformers", "transformers 5.17")])
def test_a_library_that_is_too_old_is_named(library, needed):
    pytest.importorskip(library)
    code = f"""
        import {library}
        {library}.__version__ = "0.9.2"
        try:
            import polyops.{library}
        except polyops.BackendError as error:
            print(error)
    """
    assert f"needs {needed} or later, and 0.9.2 is installed" in child.run(code)


def test_without_cuda_packages():
    assert "extra cuda12 or cuda13" in child.run(WITHOUT.format("cuda", ON_THE_HOST))


def test_without_a_gpu():
    pytest.importorskip("cuda.bindings")
    assert "NVIDIA" in child.run(WITHOUT.format("unused", ON_THE_HOST), CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
def test_without_cupy_tensors_stay_on_the_gpu():
    assert "CuPy" in child.run(WITHOUT.format("cupy", ON_THE_HOST))
    tensors = "import torch; assert ops.softmax(torch.zeros(2, device='cuda'))[0] == 0.5"
    assert child.run(WITHOUT.format("cupy", tensors)) == ""


@pytest.mark.gpu
def test_without_numba_cuda_cudnn_takes_over():
    call = "print(polyops.explain('softmax', [0.0], device='cuda').kernel.backend, ops.sum([1], device='cuda'))"
    output = child.run(WITHOUT.format("numba_cuda", call))
    assert output.startswith("cudnn 1") and "numba-cuda is missing" in output


@pytest.mark.gpu
def test_with_a_broken_cudnn(monkeypatch):
    import polyops
    from polyops.backends.cuda import probe
    from polyops.backends.cuda.cudnn import binding

    def broken():
        raise OSError("libcudnn.so.9: invalid ELF header")

    monkeypatch.setattr(binding, "library", broken)
    monkeypatch.setattr(probe, "why_no_cudnn", probe.why_no_cudnn.__wrapped__)
    with pytest.raises(polyops.BackendError, match=r"invalid ELF header.*install polyops with the extra"):
        polyops.explain("softmax", [0.0], backend="cudnn")
    assert polyops.ops.softmax([0.0], device="cuda") == 1


@pytest.mark.gpu
def test_a_child_forked_after_cuda_falls_back():
    code = f"""
        import os, warnings
        {ON_THE_HOST}
        if not (process := os.fork()):
            with warnings.catch_warnings(record=True, action="always") as caught:
                {ON_THE_HOST}
            print(caught[-1].message, flush=True)
            os._exit(0)
        os.waitpid(process, 0)
    """
    assert "spawn" in child.run(code)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(source, tmp_path):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs the git repository")
    python, requirement = tmp_path / "venv" / "bin" / "python", f"git+{ROOT.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    if source == "wheel":
        subprocess.run([python, "-I", "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, requirement], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([python, "-I", "-m", "pip", "install", "-q", requirement], check=True)
    output = subprocess.run([python, "-I", "-m", "polyops"], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "the usable backends agree" in output.stdout
    assert list(tmp_path.glob("venv/lib/*/site-packages/polyops/py.typed"))
