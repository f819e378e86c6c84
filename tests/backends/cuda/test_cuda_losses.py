"""The schedules of 16-bit losses, whose threads take many elements and may keep their exponentials."""

import numpy as np
import pytest
from cuda_schedule_probe import HOPPER, assert_compiles, outline
from ml_dtypes import bfloat16
from schedule_probe import edges, metadata_array, nest_of_call

from polyops import ops
from polyops.backends.cuda.schedule import schedule_for
from polyops.testing.cases import Case
from polyops.testing.parity import check_results, placer, to_numpy

ROWS = 3
LOSSES = {
    "capped": ("cross_entropy_and_grad", {"softcap": 10.0}),
    "KL": ("kl_divergence_and_grad", {}),
    "capped KL": ("kl_divergence_and_grad", {"softcap": 10.0}),
    "JSD": ("kl_divergence_and_grad", {"beta": 0.5}),
}


def nest_of(name, length):
    (op, keywords), x = LOSSES[name], metadata_array((ROWS, length), bfloat16)
    return nest_of_call(op, x, np.zeros(ROWS, int) if name == "capped" else x, **keywords)


def check(name, length):
    (op, keywords), rng = LOSSES[name], np.random.default_rng(length)
    x, target = (4 * rng.standard_normal((2, ROWS, length), np.float32)).astype(bfloat16)
    arrays, keywords = (
        [x, np.array([x[0].argmax(), 0, length - 1]) if name == "capped" else target],
        {**keywords, "reduction": "none"},
    )
    results = getattr(ops, op)(*map(placer("cuda"), arrays), **keywords)
    check_results(Case(op, arrays, keywords), tuple(map(to_numpy, results)))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("length", [32_000, 50_257, 128_256, 151_936, 262_144])
def test_a_vocabulary_is_read_once(name, length):
    (grid,) = schedule_for(nest_of(name, length), HOPPER).grids
    assert (grid.key.kernel, grid.key.group.keeps_decoded) == ("resident", name != "KL")


def test_kept_exponentials_compile():
    assert_compiles(schedule_for(nest_of("capped", 16_000), HOPPER))


@pytest.mark.gpu
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("length", [4104, 50_257, 151_936])
def test_a_vocabulary(name, length):
    check(name, length)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_edges(name):
    def budget(length):
        kernel, _, _, group, *_ = outline(nest_of(name, length), HOPPER) or ("rounds", 0, 0, None)
        return kernel, group and (group.max_warps, group.max_blocks, group.keeps_decoded)

    for length in edges(budget, range(1024, 600_000, 8)):
        check(name, length)
