"""The drop-ins give the same results, with the same improvements, on every path that PyTorch can send them down."""

import math
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from torchscript_support import needs_torchscript

import polyops

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import polyops.torch as PF  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "error::torch.jit.TracerWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


class Marked(torch.Tensor):
    pass


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, other):
        return self.function(x, other)


def _with_tangent(function, x, other):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)), other)).primal


def _under_a_mode(function, x, other):
    with FlopCounterMode(display=False):
        return function(x, other)


def _compiled(function, x, other):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)(x, other)


def _vmapped(function, x, other):
    return torch.vmap(function, randomness="different")(x[None], other[None])[0]


def _exported(function, x, other, strict=False):
    program = torch.export.export(Calling(function), (torch.ones_like(x), other), strict=strict)
    assert "polyops" not in program.graph_module.code
    return program.module()(x, other)


# Each runs a function of two tensors. A tracer is given other values than the run is.
QUICK_PATHS = {
    "eager": lambda function, x, other: function(x, other),
    "mode": _under_a_mode,
    "tangent": _with_tangent,
    "vmap": _vmapped,
    "subclass": lambda function, x, other: function(x.as_subclass(Marked), other).as_subclass(torch.Tensor),
    "jit.trace": lambda function, x, other: torch.jit.trace(function, (torch.ones_like(x), other), check_trace=False)(
        x, other
    ),
    "fx": lambda function, x, other: torch.fx.symbolic_trace(Calling(function))(x, other),
}
if not hasattr(torch.jit, "trace"):
    del QUICK_PATHS["jit.trace"]
SLOW_PATHS = {
    "make_fx": lambda function, x, other: make_fx(Calling(function))(torch.ones_like(x), other)(x, other),
    "export": _exported,
    "strict export": partial(_exported, strict=True),
    "compile": _compiled,
    "compiled vmap": lambda function, x, other: _compiled(partial(_vmapped, function), x, other),
}


@pytest.fixture(params=[*QUICK_PATHS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_PATHS)])
def path(request):
    return (QUICK_PATHS | SLOW_PATHS)[request.param]


def with_gradient(function, x, *others):
    y = function(x := x.clone().requires_grad_(), *others)
    return y, torch.autograd.grad(y, x, torch.arange(1, 1 + y.numel()).view_as(y).to(y))[0]


def _entropy(z):
    return -(z.softmax(-1) * z.log_softmax(-1)).sum(-1)


def _kl(z, target):
    return F.kl_div(z.log_softmax(-1), target.log_softmax(-1), reduction="batchmean", log_target=True)


# Ours and PyTorch's, for logits of shape (3, 5) and their labels.
PAIRS = {
    "softmax": (lambda x, y: PF.softmax(x, 0), lambda x, y: x.softmax(0)),
    "log_softmax": (lambda x, y: PF.log_softmax(x, 1), lambda x, y: x.log_softmax(1)),
    "logsumexp": (lambda x, y: PF.logsumexp(x, axis=1, keepdims=True), lambda x, y: x.logsumexp(1, True)),
    "dropout": (lambda x, y: PF.dropout(x, training=False) * 2, lambda x, y: x * 2),
    "rms_norm": (lambda x, y: PF.rms_norm(x, (5,), x[0]), lambda x, y: F.rms_norm(x, (5,), x[0])),
    "layer_norm": (lambda x, y: PF.layer_norm(x, (5,), x[0], x[1]), lambda x, y: F.layer_norm(x, (5,), x[0], x[1])),
    "cross_entropy": (
        lambda x, y: PF.cross_entropy(x, y, x[0].detach().exp(), label_smoothing=0.1, overwrite_logits=False),
        lambda x, y: F.cross_entropy(x, y, x[0].detach().exp(), label_smoothing=0.1),
    ),
    "one row": (lambda x, y: PF.cross_entropy(x[0], y[:1]), lambda x, y: F.cross_entropy(x[0], y[0])),
    "token_logprobs": (
        lambda x, y: PF.token_logprobs(x, y.clamp(min=0), temperature=2.0, softcap=3.0, return_entropy=True)[1],
        lambda x, y: _entropy(1.5 * (x / 3).tanh()),
    ),
    "kl_divergence": (lambda x, y: PF.kl_divergence(x, x.detach().cos()), lambda x, y: _kl(x, x.detach().cos())),
    "linear_cross_entropy": (
        lambda x, y: PF.linear_cross_entropy(x, x.T @ x, y, linear_bias=x[0]),
        lambda x, y: F.cross_entropy(F.linear(x, x.T @ x, x[0]), y),
    ),
    "linear_token_logprobs": (
        lambda x, y: PF.linear_token_logprobs(x, x.T @ x, y),
        lambda x, y: -F.cross_entropy(x @ x.T @ x, y, reduction="none"),
    ),
    "linear_kl_divergence": (
        lambda x, y: PF.linear_kl_divergence(x, x.cos(), x.detach(), x.detach()),
        lambda x, y: _kl(x @ x.cos().T, (x @ x.T).detach()),
    ),
}
LABELS = [1, -100, 4]


@pytest.mark.parametrize("name", PAIRS)
def test_values_and_gradients(name, path, device):
    (ours, theirs), x, labels = PAIRS[name], randn(3, 5), torch.tensor(LABELS)
    found, expected = with_gradient(partial(path, ours), x, labels), with_gradient(theirs, x, labels)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)


def _penalised(function, x):
    loss = function(x := x.clone().requires_grad_())
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    return torch.autograd.grad(loss + gradient.square().sum(), x)


def _penalised_under_a_mode(function, x):
    with FlopCounterMode(display=False):
        return _penalised(function, x)


def _vmapped_backward_of_a_checkpoint(function, x):
    loss = checkpoint(function, x := x.clone().requires_grad_(), use_reentrant=False)
    return torch.vmap(lambda dy: torch.autograd.grad(loss, x, dy))(x.detach()[0])


DERIVATIVES = {
    "vmap over the backward of a checkpoint": _vmapped_backward_of_a_checkpoint,
    "penalty": _penalised,
    "penalty under a mode": _penalised_under_a_mode,
    "penalty in a checkpoint": lambda f, x: _penalised(partial(checkpoint, f, use_reentrant=False), x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.sin(),)),
    "per sample": lambda f, x: torch.vmap(torch.func.grad(f))(torch.stack([x, x.sin()])),
    "jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "hessian": lambda f, x: torch.autograd.functional.hessian(f, x, vectorize=True),
    "jacrev twice": lambda f, x: torch.func.jacrev(torch.func.jacrev(f))(x),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("kind", DERIVATIVES)
def test_other_derivatives(kind, name, device):
    x, labels = randn(3, 5), torch.tensor(LABELS)
    found, expected = (DERIVATIVES[kind](lambda x, f=f: f(x, labels).cos().sum(), x) for f in PAIRS[name])
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)


def test_a_loss_of_16_bit_logits_is_float32(path, device):
    x, labels = randn(3, 5).bfloat16(), torch.tensor(LABELS)
    found = path(lambda x, y: PF.cross_entropy(x, y), x, labels)
    torch.testing.assert_close(found, F.cross_entropy(x.double(), labels).float(), rtol=1e-6, atol=0)


def test_ignored_rows_reach_nothing(path, device):
    x, ignored = torch.full((3, 5), math.nan, dtype=torch.float64), torch.full((3,), -100)
    loss, gradient = with_gradient(partial(path, lambda x, y: PF.cross_entropy(x, y)), x, ignored)
    assert loss == 0
    assert not gradient.any()
    assert path(lambda x, y: PF.cross_entropy(x[:0], y[:0]), x, ignored) == 0


def test_an_impossible_class_of_no_probability_adds_nothing(path, device):
    x, target = torch.tensor([[[0, 0, -math.inf]], [[1, 0, 0]]], dtype=torch.float64)
    loss, gradient = with_gradient(partial(path, lambda x, y: PF.cross_entropy(x, y)), x, target)
    assert loss.item() == pytest.approx(math.log(2))
    assert gradient.tolist() == [pytest.approx([-0.5, 0.5, 0])]


def test_logsumexp_of_nothing_has_a_gradient_of_zeros(path, device):
    x = torch.tensor([[-math.inf, -math.inf], [0, -math.inf]], dtype=torch.float64)
    y, gradient = with_gradient(partial(path, lambda x, _: PF.logsumexp(x, 1)), x, torch.zeros(()))
    assert (y.tolist(), gradient.tolist()) == ([-math.inf, 0], [[0, 0], [2, 0]])


@pytest.mark.gpu
def test_a_bad_label_on_a_gpu_gives_a_row_of_nan(path):
    x, labels = randn(3, 5).cuda(), torch.tensor([1, 5, -1], device="cuda")
    losses = path(lambda x, y: PF.cross_entropy(x, y, reduction="none"), x, labels)
    assert losses.isnan().tolist() == [False, True, True]


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_has_one_pattern_and_drops_nan(inplace, path, device):
    x = torch.tensor([1.0, math.nan], dtype=torch.float64).repeat(2000).requires_grad_()
    y = path(lambda x, _: PF.dropout(x * 1, 0.75, inplace=inplace), x, torch.zeros(()))
    (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert torch.equal(gradient, 4.0 * (y != 0).double())
    assert all(abs((half == 0).double().mean() - 0.75) < 0.05 for half in (y[::2], y[1::2]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_the_pattern_of_a_subclass(reentrant, device):
    x = torch.ones(1000, dtype=torch.float64, requires_grad=True)
    y = checkpoint(lambda x: PF.dropout(x.as_subclass(Marked)) ** 2, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_recorded_and_batched_gradients_of_dropout_have_its_pattern(device):
    x, dys = torch.ones(4, 250, dtype=torch.float64, requires_grad=True), randn(2, 250, 4)
    y = PF.dropout(x.T)

    def gradient(dy, **keywords):
        return torch.autograd.grad(y, x, dy, retain_graph=True, **keywords)[0].mT

    assert torch.equal(gradient(dys[0], create_graph=True), dys[0] * y)
    assert torch.equal(gradient(dys, is_grads_batched=True), dys * y)
    assert torch.equal(torch.vmap(gradient)(dys), dys * y)


def test_a_checkpoint_replays_the_pattern_under_vmap(device):
    x, dys = torch.ones(1000, dtype=torch.float64, requires_grad=True), randn(2, 1000)
    y = checkpoint(lambda x: PF.dropout(x) ** 2, x, use_reentrant=False)
    assert torch.equal(torch.vmap(lambda dy: torch.autograd.grad(y, x, dy)[0], randomness="same")(dys), 2 * dys * y)


def test_dropout_follows_the_randomness_of_vmap(device):
    x = torch.ones(2, 1000)
    assert torch.equal(*torch.vmap(PF.dropout, randomness="same")(x))
    assert not torch.equal(*torch.vmap(PF.dropout, randomness="different")(x))
    assert torch.equal(torch.vmap(PF.Dropout().eval())(x), x)
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(PF.dropout)(x)


def test_overwritten_logits_have_batched_gradients_and_no_second_derivatives(device):
    x, labels, dys = randn(3, 5).requires_grad_(), torch.tensor(LABELS), randn(2)
    losses = PF.cross_entropy(x * 1, labels, overwrite_logits=True), F.cross_entropy(x, labels)
    with pytest.raises(polyops.StateError, match=r"second derivatives .* overwrite_logits"):
        torch.autograd.grad(losses[0], x, create_graph=True)
    torch.testing.assert_close(*(torch.autograd.grad(loss, x, dys, is_grads_batched=True) for loss in losses))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: PF.cross_entropy(x, y[:2]), "target has shape"),
        (lambda x, y: PF.cross_entropy(x, y, x[:, 0]), "weight has shape"),
        (lambda x, y: PF.cross_entropy(x, y, softcap=-1.0), "softcap must be"),
        (lambda x, y: PF.cross_entropy(x, y, z_loss=-1.0), "z_loss must be"),
        (lambda x, y: PF.cross_entropy(x, y > 0), "target has dtype"),
        (lambda x, y: PF.token_logprobs(x, y, temperature=0.0), "temperature must be"),
        (lambda x, y: PF.token_logprobs(x, y, temperature=x[0]), "temperature has shape"),
        (lambda x, y: PF.kl_divergence(x, x[:1]), "target_logits has shape"),
        (lambda x, y: PF.kl_divergence(x, x, beta=2.0), "beta must be"),
        (lambda x, y: PF.kl_divergence(x, x, row_mask=y), "row_mask has dtype"),
        (lambda x, y: PF.kl_divergence(x, (x * 1).requires_grad_()), "target_logits requires grad"),
    ],
)
@pytest.mark.parametrize("name", ["eager", "mode", "subclass"])
def test_bad_arguments_raise_on_every_path(name, call, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        QUICK_PATHS[name](call, randn(3, 5), torch.tensor(LABELS))
    assert isinstance(caught.value, polyops.PolyopsError)


def model_of(library):
    torch.manual_seed(0)
    layers = [library.Dropout(0.5), library.LayerNorm(8), library.LogSoftmax(0), library.Softmax(-1)]
    return nn.Sequential(nn.Linear(4, 8), *layers)


class Step(nn.Module):
    def __init__(self, library):
        super().__init__()
        self.model, self.norm, self.loss = model_of(library), library.RMSNorm(8), library.CrossEntropyLoss()

    def forward(self, x, labels):
        return self.loss(self.norm(self.model(x)), labels)


@pytest.mark.parametrize(
    "convert", [pytest.param(lambda model: torch.jit.script(model), marks=needs_torchscript), torch.fx.symbolic_trace]
)
@pytest.mark.parametrize("training", [False, True])
def test_a_converted_model_follows_train_and_eval(convert, training, device):
    step, x, labels = convert(Step(PF).train(training)), torch.randn(3, 4), torch.tensor(LABELS)
    assert step.train()(x, labels) != step(x, labels)
    torch.testing.assert_close(step.eval()(x, labels), Step(nn).eval()(x, labels))


@needs_torchscript
def test_scripted_functions():
    def function(x, labels):
        y = PF.logsumexp(x, 1, True) + PF.logsumexp(x, (0, 1)) + PF.dropout(x, 0.5, training=False)
        y = PF.layer_norm(PF.rms_norm(PF.softmax(y, dim=0), [5]), (5,))
        return PF.cross_entropy(y, labels, label_smoothing=0.1, softcap=3.0) + PF.cross_entropy(y[0], x[0].exp())

    arguments = randn(3, 5), torch.tensor(LABELS)
    torch.testing.assert_close(torch.jit.script(function)(*arguments), function(*arguments))
    torch.testing.assert_close(torch.jit.script(PF.LogSumExp(1))(arguments[0]), arguments[0].logsumexp(1))


WITHOUT_POLYOPS = """
import sys, torch
sys.modules["polyops"] = None
x, expected, traced = torch.load("values.pt", weights_only=False)
programs = [torch.export.load(name).module() for name in ("exported.pt2", "decomposed.pt2")]
for model in (traced, torch.jit.load("scripted.pt"), torch.jit.load("traced.pt"), *programs):
    torch.testing.assert_close(model(x), expected)
"""


@pytest.mark.slow
@needs_torchscript
def test_saved_models_load_without_polyops(tmp_path):
    model, x = model_of(PF).eval(), torch.randn(3, 4)
    torch.save((x, model_of(nn).eval()(x), torch.fx.symbolic_trace(model)), tmp_path / "values.pt")
    torch.jit.script(model).save(tmp_path / "scripted.pt")
    torch.jit.trace(model, torch.randn(2, 4)).save(tmp_path / "traced.pt")
    program = torch.export.export(model, (torch.randn(7, 4),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, tmp_path / "exported.pt2")
    torch.export.save(program.run_decompositions(), tmp_path / "decomposed.pt2")
    subprocess.run([sys.executable, "-c", WITHOUT_POLYOPS], cwd=tmp_path, check=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

    def exported(model, *examples):
        torch.onnx.export(model.eval(), examples, file := tmp_path / "model.onnx", dynamo=dynamo)
        session = evaluator(str(file))
        return lambda *inputs: session.run(None, dict(zip(session.input_names, map(np.array, inputs), strict=True)))[0]

    def scored(z, labels):
        return PF.cross_entropy(z, labels, label_smoothing=0.1) + PF.logsumexp(z, 1)

    x, z, labels = torch.randn(3, 4), torch.randn(3, 5), torch.tensor(LABELS)
    found = exported(model_of(PF), x.cos())(x)
    np.testing.assert_allclose(found, model_of(nn).eval()(x).detach(), rtol=1e-4)
    found = exported(Calling(scored), z.cos(), labels.flip(0))(z, labels)
    np.testing.assert_allclose(found, F.cross_entropy(z, labels, label_smoothing=0.1) + z.logsumexp(1), rtol=1e-5)
