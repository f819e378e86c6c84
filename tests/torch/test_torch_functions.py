"""polyops.torch against PyTorch's own functions, run in float64."""

import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest

import polyops
from polyops.testing import reference
from polyops.testing.parity import assert_close

torch = pytest.importorskip("torch")
P = pytest.importorskip("polyops.torch")
F = torch.nn.functional


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def leaf(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def wide(tensor):
    return tensor.detach().double().cpu().numpy()


def assert_same(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-14)
    dy = torch.randn_like(theirs)
    found, expected = (torch.autograd.grad(result, inputs, dy) for result in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize(
    "name", ["softmax", "log_softmax", "dropout", "cross_entropy", "Softmax", "Dropout", "CrossEntropyLoss"]
)
def test_signatures_are_pytorchs(name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(one.name, one.default) for one in parameters if one.kind is not one.KEYWORD_ONLY]

    assert positional(getattr(P, name)) == positional(getattr(F if name.islower() else torch.nn, name))


def test_polyops_does_not_import_pytorch():
    subprocess.run([sys.executable, "-c", "import polyops, sys; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(("shape", "dim"), [((3, 5), -1), ((2, 5, 3), 1), ((), 0), ((0, 4), 1)])
def test_softmax(name, shape, dim, device):
    x = leaf(*shape, device=device)
    assert_same(getattr(P, name)(x, dim), getattr(F, name)(x, dim), x)


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 5, 3)])
def test_the_implicit_dim_is_pytorchs(shape):
    x = leaf(*shape)
    with pytest.warns(UserWarning, match="softmax: dim=None") as caught:
        ours = P.softmax(x), P.Softmax()(x)
    assert [warning.filename for warning in caught] == [__file__] * 2
    with pytest.warns(UserWarning):
        torch.testing.assert_close(ours, (F.softmax(x),) * 2)


@pytest.mark.parametrize(
    ("given", "asked"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float64), (torch.int64, torch.float32)]
)
def test_dtype_converts_the_input(given, asked):
    x = (3 * torch.randn(3, 5)).to(given)
    y = P.softmax(x, 1, dtype=asked)
    assert y.dtype == asked
    assert_close(y, reference.softmax(wide(x)))


@pytest.mark.parametrize(("dim", "keepdim"), [(1, False), ((0, -1), True), ([0, 1, 2], False)])
def test_logsumexp(dim, keepdim, device):
    x = leaf(2, 5, 3, device=device)
    assert_same(P.LogSumExp(dim, keepdim)(x), torch.logsumexp(x, dim, keepdim), x)


def test_logsumexp_of_integers_into_out():
    x, out = torch.arange(6).reshape(2, 3), torch.empty(0)
    assert P.logsumexp(x, 1, out=out) is out
    torch.testing.assert_close(out, torch.logsumexp(x, 1))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("p", [0.0, 0.75, 1.0])
def test_dropout(p, inplace, device):
    x = torch.ones(4000, device=device, dtype=torch.float64, requires_grad=True)
    for given in (x.detach().clone(), x.clone()):
        y = P.dropout(given, p, inplace=inplace)
        assert (y is given) == (inplace or p == 0)
        assert set(y.tolist()) == {0.0: {1}, 0.75: {0, 4}, 1.0: {0}}[p]
        assert abs((y == 0).double().mean() - p) < 0.035
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_dropout_follows_manual_seed(device):
    x, layer = torch.ones(256, device=device, dtype=torch.float64), P.Dropout()

    def two_draws(seed):
        torch.manual_seed(seed)
        return torch.stack([layer(x), layer(x)])

    first = two_draws(1)
    assert torch.equal(first, two_draws(1))
    assert not torch.equal(first, two_draws(2))
    assert not torch.equal(*first)
    assert layer.eval()(x) is x


@pytest.mark.parametrize("shape", [(5,), (4, 5), (2, 5, 3, 2)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("target_kind", ["indices", "probabilities"])
@pytest.mark.parametrize("with_options", [False, True])
def test_cross_entropy(shape, reduction, target_kind, with_options, device):
    x, axis = leaf(*shape, device=device), int(len(shape) > 1)
    options = {"reduction": reduction}
    if with_options:
        options |= {"weight": torch.rand(5, device=device, dtype=torch.float64), "label_smoothing": 0.25}
    if target_kind == "indices":
        target, inputs = torch.randint(5, shape[:axis] + shape[axis + 1 :], device=device), (x,)
        if axis:
            target[0] = -100
    else:
        target = torch.rand_like(x).softmax(axis).requires_grad_()
        inputs = (x, target)
    assert_same(P.CrossEntropyLoss(**options)(x, target), F.cross_entropy(x, target, **options), inputs)


def test_an_impossible_class_with_no_probability_costs_nothing():
    x = torch.tensor([[0.0, 0.0, -torch.inf]], dtype=torch.float64, requires_grad=True)
    loss = P.cross_entropy(x, torch.tensor([[1.0, 0.0, 0.0]]))
    loss.backward()
    assert loss.item() == pytest.approx(np.log(2))
    assert x.grad.tolist() == [pytest.approx([-0.5, 0.5, 0])]


@pytest.mark.parametrize(("legacy", "reduction"), [({"size_average": False}, "sum"), ({"reduce": False}, "none")])
def test_the_deprecated_reductions(legacy, reduction):
    x, labels = leaf(4, 5), torch.arange(4)
    with pytest.warns(UserWarning, match=reduction):
        ours = P.cross_entropy(x, labels, **legacy)
    assert_same(ours, F.cross_entropy(x, labels, reduction=reduction), x)


def test_token_logprobs(device):
    x, ids = leaf(2, 3, 5, device=device), torch.randint(5, (2, 3), device=device)
    layer = pickle.loads(pickle.dumps(P.TokenLogprobs(temperature=0.7, return_entropy=True)))
    policy = torch.distributions.Categorical(logits=x / 0.7)
    assert_same(torch.stack(layer(x, ids)), torch.stack([policy.log_prob(ids), policy.entropy()]), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: P.softmax(x.tolist(), 0), "softmax: the input must be a tensor, not a list"),
        (lambda x: P.softmax(x, 2), "softmax: dim=2"),
        (lambda x: P.softmax(x, 1, dtype=torch.int64), "softmax: dtype .*int64"),
        (lambda x: P.logsumexp(x, 1, out=torch.empty(0)), "logsumexp: out="),
        (lambda x: P.dropout(x, 1.5), "dropout: p .* 1.5"),
        (lambda x: P.dropout(x.long()), "dropout: .*int64"),
        (lambda x: P.cross_entropy(x, torch.tensor([0, 1, 5])), "cross_entropy: target holds 5"),
        (lambda x: P.cross_entropy(x, torch.zeros(3)), r"cross_entropy: .*probabilities.*\(3,\)"),
        (lambda x: P.cross_entropy(x, x, ignore_index=0), "cross_entropy: ignore_index=0"),
        (lambda x: P.cross_entropy(x, x, torch.ones(1)), "cross_entropy: weight has shape"),
        (lambda x: P.cross_entropy(x, x, reduction="max"), "cross_entropy: reduction .*'max'"),
        (lambda x: P.cross_entropy(x, x, label_smoothing=2), "cross_entropy: label_smoothing .* 2"),
        (lambda x: P.cross_entropy(x, torch.arange(3), leaf(5)), "cross_entropy: weight requires grad"),
        (lambda x: P.cross_entropy(x, torch.arange(3), class_offset=0), "cross_entropy: class_offset=0"),
        (lambda x: P.cross_entropy(x, torch.arange(3), overwrite_logits="no"), "overwrite_logits .*'no'"),
        (lambda x: P.token_logprobs(x, torch.arange(3), temperature=leaf()), "temperature requires grad"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(polyops.PolyopsError, match=message):
        call(leaf(3, 5))
