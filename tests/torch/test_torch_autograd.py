"""`ops` on tensors that require grad: each gradient is right, or the call is refused."""

import numpy as np
import pytest
from torchscript_support import needs_torchscript

import polyops
from polyops import ops
from polyops.core.registry import OPS
from polyops.testing import reference
from polyops.testing.cases import make_case
from polyops.testing.parity import assert_close

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def leaf(*shape, device="cpu", dtype=torch.float64):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return values.to(device, dtype).requires_grad_()


def wide(tensor):
    return tensor.detach().double().cpu().numpy()


KEPT = np.array([True, False, True, True, True])
LABELS = [1, -100, 4]
CALLS = {
    "softmax": lambda x: ops.softmax(x, scale=0.7),
    "softmax_masked": lambda x: ops.softmax(x, where=KEPT, causal=True),
    "softmax_log": lambda x: ops.softmax(x, algorithm="log"),
    "log_softmax": lambda x: ops.log_softmax(x, [0, 1]),
    "logsumexp": lambda x: ops.logsumexp(x, 1, keepdims=True, where=KEPT),
    "sum": lambda x: ops.sum(x, 1),
    "mean": lambda x: ops.mean(x),
    "sum_squares": lambda x: ops.sum_squares(x, 1, average=True),
    "max": lambda x: ops.max(x, 1),
    "min": lambda x: ops.min(x, 1, keepdims=True),
    "dropout": lambda x: ops.dropout(x, 0.4, seed=3, offset=5)[0],
    "dropout_seed_tensor": lambda x: ops.dropout(x, 0.4, seed=torch.tensor(3, device=x.device))[0],
    "dropout_off": lambda x: ops.dropout(x, training=False)[0],
    "softmax_dropout": lambda x: ops.softmax_dropout(x, 0.4, seed=3, scale=2.0, where=KEPT)[0],
    "cross_entropy": lambda x: ops.cross_entropy(x, LABELS, weight=np.arange(1.0, 6), label_smoothing=0.1),
    "cross_entropy_rows": lambda x: ops.cross_entropy(x, torch.tensor(LABELS), reduction="none"),
    "token_logprobs": lambda x: ops.token_logprobs(x, LABELS, temperature=0.7),
    "token_entropy": lambda x: ops.token_logprobs(x, LABELS, return_entropy=True),
    "rms_norm": lambda x: ops.rms_norm(x, x[0], weight_offset=1.0),
    "layer_norm": lambda x: ops.layer_norm(x, x[0], x[1]),
    "swiglu": lambda x: ops.swiglu(x, x.flip(0)),
    "rope": lambda x: ops.rope(x[:, :4], x[0, 1:], x[:, 1:]),
}


@pytest.mark.parametrize("name", CALLS)
def test_gradcheck(name, device):
    assert torch.autograd.gradcheck(CALLS[name], leaf(3, 5, device=device))


@pytest.mark.parametrize("op", [pytest.param(name, marks=pytest.mark.slow) for name in OPS if OPS[name].gradient])
def test_gradcheck_on_a_sample_call(op, device):
    case = make_case(op, (3, 6), -1, np.dtype(np.float64), np.random.default_rng(0), options=True)
    (x, *others), keywords = case.arguments(lambda array: torch.tensor(array, device=device))

    def call(x):
        results = getattr(ops, op)(x, *others, **keywords)
        return (results[0] if isinstance(results, tuple) else results).nan_to_num(neginf=0)

    assert torch.autograd.gradcheck(call, x.requires_grad_())


def assert_differentiable_twice(call, *inputs):
    """The recorded gradient is the kernel's, its own gradient is right, and both can be taken for a batch at once."""

    def finite(*inputs):
        results = call(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        return torch.cat([one.masked_fill(one.isinf(), 0).flatten() for one in results])

    y = finite(*inputs)
    dys = torch.randn(2, *y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(1)).to(y.device)

    def gradients(dy, **keywords):
        return torch.autograd.grad(y, inputs, dy, retain_graph=True, **keywords)

    expected = [torch.stack(each) for each in zip(*map(gradients, dys), strict=True)]
    recorded = [torch.stack(each) for each in zip(*(gradients(dy, create_graph=True) for dy in dys), strict=True)]
    for found in (recorded, gradients(dys, is_grads_batched=True), torch.vmap(gradients)(dys)):
        torch.testing.assert_close(list(found), expected, rtol=1e-10, atol=1e-13)
    assert torch.autograd.gradgradcheck(finite, inputs, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_second_derivatives_and_batched_gradients(name, device):
    assert_differentiable_twice(CALLS[name], leaf(3, 5, device=device))


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.rms_norm(x, x[0], residual=x.cos()),
        lambda x: ops.layer_norm(x, x[:, 0], residual=x.cos(), axis=0)[1],
        lambda x: ops.rope(x[:, :2], [0.6, 0.6], np.array([0.8, 0.8])),
        lambda x: ops.logsumexp(x, 1, b=[1.0, 0.0, -0.2, 2.0, 3.0], return_sign=True),
        lambda x: ops.logsumexp(x, 0, where=KEPT),
        lambda x: ops.softmax(x.T, causal=True),
        lambda x: ops.top_k(x, 2, 0)[0].exp(),
        lambda x: ops.sample(x, temperature=[0.0, 0.5, 2.0], where=KEPT, seed=1, return_logprob=True)[1],
        lambda x: ops.sample(x[0], temperature=0.7, seed=1, return_logprob=True)[1],
        lambda x: ops.log_softmax(x, 0, where=KEPT),
        lambda x: ops.softmax_dropout(x, 0.5, training=False, causal=True)[0],
        lambda x: ops.max(x[0, 0]) * ops.sum(x[0, 1]) * ops.softmax(x[0, 2]),
        lambda x: ops.cross_entropy(x.T, LABELS, 0, softcap=2.0, z_loss=0.1, reduction="sum"),
        lambda x: ops.cross_entropy(x, np.ones((3, 5)) * KEPT, weight=np.arange(5.0), label_smoothing=0.2),
        lambda x: ops.token_logprobs(x, LABELS, temperature=[0.5, 1.0, 2.0], return_entropy=True)[1],
        lambda x: ops.kl_divergence(x, np.where(np.ones((3, 1)) * KEPT, 1.0, -np.inf), row_mask=KEPT[:3]),
        lambda x: ops.kl_divergence(x, np.eye(3, 5), 0, beta=1.0, temperature=2.0, reduction="none"),
        lambda x: ops.kl_divergence(x, np.where(np.eye(3, 5), -np.inf, 0), beta=0.3, softcap=2.0),
    ],
)
def test_second_derivatives_with_other_options(call, device):
    assert_differentiable_twice(call, leaf(3, 5, device=device))


def _standardised(x, weight, /, *biases, power=1.5):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * abs(weight) ** power + biases[0], x.var(-1)


def _halves(x, unused):
    first, second = np.split(x, 2, axis=-1)
    joined = np.concatenate([np.tanh(second), np.maximum(first, 0) * second], axis=-1)
    return joined * x.max(-1, keepdims=True) / x.shape[-1]


def _down_columns(x, scale):
    z = np.where(~(x > 1), x * scale, np.log1p(np.square(x)))
    return ops.softmax(z, 0) * np.expm1(z).sum(0) + ops.logsumexp(z, 0) * (x < 0).sum(0)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (_standardised, [(3, 5), (5,), (3, 1)]),
        pytest.param(_halves, [(3, 1, 6), (2,)], marks=pytest.mark.slow),
        pytest.param(_halves, [(3, 2), ()], marks=pytest.mark.slow),
        pytest.param(_down_columns, [(4, 3), ()], marks=pytest.mark.slow),
    ],
)
def test_second_derivatives_of_a_fused_function(function, shapes, device):
    assert_differentiable_twice(polyops.fuse(function), *(leaf(*shape, device=device) for shape in shapes))


@pytest.mark.slow
def test_a_recorded_gradient_of_16_bit_floats_is_rounded_once(device):
    x, weight = leaf(3, 64, device=device, dtype=torch.bfloat16), leaf(64, device=device, dtype=torch.float32)
    dy = leaf(64, 3, device=device, dtype=torch.bfloat16).detach().T
    found = torch.autograd.grad(ops.rms_norm(x, weight), (x, weight), dy, create_graph=True)
    for gradient, expected in zip(found, reference.rms_norm_grad(wide(x), wide(dy), wide(weight)), strict=True):
        assert_close(gradient.detach(), expected)


def test_a_float32_result_gives_a_gradient_in_the_input_dtype(device):
    x, dy = leaf(3, 5, device=device, dtype=torch.bfloat16), leaf(5, 3, device=device).detach().T.float()
    y = ops.softmax(x, dtype=torch.float32)
    y.backward(dy)
    assert (y.dtype, x.grad.dtype) == (torch.float32, torch.bfloat16)
    assert_close(x.grad, reference.softmax_grad(reference.softmax(wide(x)).value, wide(dy)))


def test_ties_share_the_gradient():
    x = torch.tensor([[1.0, 2.0, 2.0]] * 2, dtype=torch.float64, requires_grad=True)
    ops.max(x, 1).sum().backward()
    assert x.grad.tolist() == [[0, 0.5, 0.5]] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pooled_result_is_an_ordinary_tensor(dtype):
    x = leaf(512, 512, dtype=dtype)
    y, mask = ops.dropout(x, 0.5, seed=1)
    assert not y._is_view()
    y.mul_(3)[:256].zero_()
    y.backward(torch.ones_like(y))
    expected = 6.0 * mask.to_array()
    expected[:256] = 0
    np.testing.assert_array_equal(wide(x.grad), expected)
    ops.dropout(x, 0.5, seed=2)
    np.testing.assert_array_equal(wide(x.grad), expected)


def test_a_change_to_what_backward_needs_is_noticed():
    y = ops.softmax(leaf(3, 5))
    loss = ops.cross_entropy(leaf(3, 5), labels := torch.tensor(LABELS))
    y.mul_(2)
    labels.zero_()
    for result in (y.sum(), loss):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.backward()


def test_numpy_labels_may_be_reused_before_backward():
    loss = ops.cross_entropy(x := leaf(3, 5), labels := np.array(LABELS))
    labels[:] = 0
    loss.backward()
    assert_close(x.grad, reference.cross_entropy_grad(wide(x), np.array(LABELS), 1.0))


def test_a_sum_does_not_keep_its_input():
    hidden = (x := leaf(3, 5)) * 2
    total = ops.sum(hidden, 1)
    hidden.zero_()
    total.sum().backward()
    assert x.grad.unique().tolist() == [2]


def test_a_gradient_of_zeros_without_memory():
    torch.sgn(ops.softmax(x := leaf(3, 5))).sum().backward()
    assert x.grad.unique().tolist() == [0]
    assert ops.sum(torch._efficientzerotensor((3, 5), dtype=torch.float64), 1).tolist() == [0, 0, 0]


def test_grad_mode_is_read_at_each_call():
    x = leaf(3, 5)
    for call in (ops.softmax, lambda x: ops.cross_entropy(x, LABELS)):
        for mode, recorded in [(torch.enable_grad, True), (torch.no_grad, False), (torch.inference_mode, False)]:
            with mode():
                assert call(x).requires_grad == recorded
        with torch.inference_mode(), torch.enable_grad():
            assert not call(x).requires_grad


def test_a_bad_label_raises_after_a_good_call():
    for rows in (3, 300):
        x, labels = leaf(rows, 5), torch.full((rows,), -100)
        ops.cross_entropy(x, labels)
        labels[-1] = 5
        with pytest.raises(polyops.ArgumentError, match="cross_entropy: labels holds 5"):
            ops.cross_entropy(x, labels)


def test_explain_takes_tensors_that_require_grad():
    assert polyops.explain("cross_entropy", leaf(3, 5), LABELS).kernel.op == "cross_entropy"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.softmax(x, out=torch.empty_like(x)), "softmax: out="),
        (lambda x: ops.softmax(x.detach(), out=x), "softmax: out="),
        (lambda x: ops.cross_entropy(x, LABELS, out=x.new_empty(())), "cross_entropy: out="),
        (lambda x: ops.cross_entropy(x, LABELS, weight=leaf(5)), "weight requires grad"),
        (lambda x: ops.cross_entropy(x.detach(), LABELS, weight=leaf(5)), "weight requires grad"),
        (lambda x: ops.cross_entropy(wide(x), LABELS, weight=leaf(5)), "weight requires grad"),
        (lambda x: ops.logsumexp(x, b=leaf(5)), "logsumexp: b requires grad"),
        (lambda x: ops.softmax(x.detach(), scale=leaf().abs()), "(scale|temperature|label_smoothing) requires grad"),
        (
            lambda x: ops.token_logprobs(x, LABELS, temperature=leaf().abs()),
            "(scale|temperature|label_smoothing) requires grad",
        ),
        (lambda x: ops.softmax_grad(x, x.detach()), "softmax_grad: .* not differentiable"),
        (lambda x: ops.softmax_grad(wide(x), x), "softmax_grad: .* not differentiable"),
        (lambda x: ops.cross_entropy_and_grad(x, LABELS), "cross_entropy_and_grad: .* not differentiable"),
    ],
)
def test_a_gradient_is_never_dropped(call, message):
    with pytest.raises(polyops.ArgumentError, match=message):
        call(leaf(3, 5))


@pytest.mark.parametrize("logits", [lambda: leaf(3, 5), lambda: leaf(3, 5).detach(), lambda: [[0.0] * 5] * 3])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.cross_entropy(x, leaf(3)), "labels has dtype float"),
        (lambda x: ops.cross_entropy(x, leaf(3), weight=leaf(5)), "labels has dtype float"),
        (lambda x: ops.token_logprobs(x, leaf(3)), "ids has dtype float"),
        (lambda x: ops.softmax(x, where=leaf(5)), "where has dtype float"),
    ],
)
def test_an_argument_that_cannot_hold_floats_is_named_though_it_requires_grad(call, message, logits):
    with pytest.raises(polyops.ArgumentTypeError, match=message):
        call(logits())


def _dual(call, x):
    with forward_ad.dual_level():
        call(forward_ad.make_dual(x, torch.ones_like(x)))


def _fake(call, x):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        call(x)


def _freed(call, x):
    x = torch.cat([x, x])
    half = x[3:]
    x.untyped_storage().resize_(0)
    call(half)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


@pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["softmax", "cross_entropy"])
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (_dual, "forward-mode"),
        (lambda call, x: torch.vmap(call)(x[None]), "torch.func"),
        (lambda call, x: torch.func.grad(lambda x: call(x).sum())(x), "torch.func"),
        (lambda call, x: torch.func.functionalize(lambda _: call(x))(x), "torch.func"),
        (lambda call, x: call(x.to("meta")), "'meta'"),
        (lambda call, x: call(torch._subclasses.FakeTensorMode().from_tensor(x)), "FakeTensor"),
        (_fake, "tracing"),
        pytest.param(lambda call, x: torch.jit.trace(call, x), "tracing", marks=needs_torchscript),
        (lambda call, x: call(torch.Tensor._make_wrapper_subclass(Wrapper, x.shape, dtype=x.dtype)), "Wrapper"),
        (_freed, "no memory"),
        (lambda call, x: call(x.to_sparse()), "sparse"),
    ],
)
def test_a_tensor_that_kernels_cannot_read_is_refused(name, use, message):
    x = leaf(3, 5).detach()
    CALLS[name](x)  # so that a plan for its like is waiting
    with pytest.raises(polyops.PolyopsError, match=f"{name}.*{message}"):
        use(CALLS[name], x)


@pytest.mark.parametrize("return_sign", [False, True])
def test_weighted_logsumexp(return_sign):
    x, b = torch.linspace(-2, 3, 12, dtype=torch.float64).reshape(3, 4), torch.tensor([1.0, 0.0, -0.2, 2.0])
    assert torch.autograd.gradcheck(lambda x: ops.logsumexp(x, 1, b=b, return_sign=return_sign), x.requires_grad_())
