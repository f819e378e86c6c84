"""What code written for PyTorch relies on: its kinds of tensor, layouts, spellings, errors and copies."""

import copy
import pickle
import threading
from functools import partial

import numpy as np
import pytest

import polyops

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402

import polyops.torch as PF  # noqa: E402


class Stock:
    """PyTorch's own functions, under the names that `polyops.torch` has for them."""

    logsumexp = torch.logsumexp

    def __getattr__(self, name):
        return getattr(F if name.islower() else torch.nn, name)


STOCK = Stock()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def randn(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


CALLS = {
    "softmax": lambda library, x: library.softmax(x, -1),
    "log_softmax": lambda library, x: library.log_softmax(x, -1),
    "logsumexp": lambda library, x: library.logsumexp(x, -1),
    "dropout": lambda library, x: library.dropout(x, 1e-12),
    "dropout of all": lambda library, x: library.dropout(x, 1.0),
    "rms_norm": lambda library, x: library.rms_norm(x, (4,)),
    "layer_norm": lambda library, x: library.layer_norm(x, (4,)),
    "cross_entropy": lambda library, x: library.cross_entropy(x, x.detach(), reduction="none"),
}
KINDS = {
    "complex": lambda x: torch.complex(x, x.cos()),
    "conjugate": lambda x: torch.complex(x, x.cos()).conj(),
    "negative view": lambda x: torch.complex(x, x.cos()).conj().imag,
    "sparse": lambda x: x.relu().to_sparse(),
    "mkldnn": lambda x: x.float().cpu().to_mkldnn(),
    "nested": lambda x: torch.nested.nested_tensor([x[0], x[1, :2]]),
    "jagged": lambda x: torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged),
    "parameter": torch.nn.Parameter,
    "meta": lambda x: x.to("meta"),
    "empty rows": lambda x: x[:0],
    "empty classes": lambda x: x[:, :0],
    "integers": lambda x: x.long(),
    "float8": lambda x: x.to(torch.float8_e4m3fn),
}


def dense(tensor):
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    return tensor.to_dense()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CALLS)
def test_other_kinds_of_tensor_fare_as_in_pytorch(name, kind, device):
    if (name, kind) == ("dropout of all", "sparse"):
        pytest.skip("PyTorch's own result is uninitialised memory")
    x = KINDS[kind](randn(2, 3, 4, device=device))
    try:
        expected = CALLS[name](STOCK, x)
    except Exception:
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            CALLS[name](PF, x)
        return
    found = CALLS[name](PF, x)
    assert (type(found), found.layout) == (type(expected), expected.layout)
    torch.testing.assert_close(dense(found), dense(expected))


LAYOUTS = {
    "channels last": lambda x: x.to(memory_format=torch.channels_last),
    "sliced": lambda x: x.to(memory_format=torch.channels_last)[:, :, ::2],
    "reversed": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "expanded": lambda x: x[0, :, :1].expand(x.shape),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["plain", "recorded", "compiled"])
@pytest.mark.parametrize("name", CALLS)
def test_results_have_pytorchs_strides(name, way, device):
    torch.compiler.reset()
    call = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True) if way == "compiled" else CALLS[name]
    for layout in LAYOUTS.values():
        x = layout(randn(2, 3, 5, 4, device=device).requires_grad_(way != "plain"))
        torch.testing.assert_close(call(PF, x), CALLS[name](STOCK, x), check_stride=True)


@pytest.mark.parametrize("inplace", [False, True])
def test_the_layout_does_not_change_a_pattern(inplace, device):
    x = torch.ones(2, 30, 5, 4, dtype=torch.float64, device=device, requires_grad=True)
    torch.manual_seed(1)
    expected = PF.dropout(x)
    torch.manual_seed(1)
    y = PF.dropout(x.to(memory_format=torch.channels_last), inplace=inplace)
    assert torch.equal(y, expected)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


SPELLINGS = [
    lambda library, x, y: library.cross_entropy(x[0], y[:1], reduction="none"),
    lambda library, x, y: library.cross_entropy(x[0, :1], x[0, :1]),
    lambda library, x, y: library.cross_entropy(input=x, target=y.byte()),
    lambda library, x, y: library.cross_entropy(x[:, :0], y * 0 - 100, reduction="sum"),
    lambda library, x, y: library.logsumexp(x, axis=(0, 1), keepdims=True),
    lambda library, x, y: library.logsumexp(input=x, dim=torch.Size([1])),
    lambda library, x, y: library.logsumexp(x[0, 0], 0),
    lambda library, x, y: library.logsumexp(y, 0, out=x.new_empty(0)),
    lambda library, x, y: library.layer_norm(x, x.shape, eps=-1e-3),
    lambda library, x, y: library.rms_norm(x, [np.int64(5)], eps=0),
    lambda library, x, y: library.layer_norm(x, (torch.tensor(5),)),
    lambda library, x, y: library.dropout(y, 0.5, training=False),
    lambda library, x, y: library.dropout(y, 0),
    lambda library, x, y: library.softmax(y, 0, dtype=torch.float64),
    lambda library, x, y: library.softmax(x.cdouble(), 0, dtype=torch.float64),
]


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("call", SPELLINGS)
def test_spellings(call, device):
    x, labels = randn(3, 5, device=device), torch.arange(3, device=device)
    torch.testing.assert_close(call(PF, x, labels), call(STOCK, x, labels))


@pytest.mark.parametrize("name", CALLS)
def test_enable_grad_within_inference_mode_records_nothing(name):
    x = randn(3, 4).requires_grad_()
    with torch.inference_mode(), torch.enable_grad():
        found, expected = CALLS[name](PF, x), CALLS[name](STOCK, x)
    assert not found.requires_grad
    torch.testing.assert_close(found, expected)


def with_options(real, whole, x, labels):
    """Every option is made by one of those two functions."""
    loss = {"softcap": real(4), "ignore_index": whole(1)}
    return (
        PF.Dropout(real(2**-60))(x),
        PF.log_softmax(x, whole(0)),
        PF.logsumexp(x, [whole(1)]),
        PF.layer_norm(x, (5,), eps=real(0.25)),
        PF.rms_norm(x, (5,), eps=real(0.25)),
        PF.cross_entropy(x, labels, label_smoothing=real(0.25), z_loss=real(0.5), **loss),
        PF.token_logprobs(x, labels, temperature=real(2), **loss),
        PF.kl_divergence(x, x.cos(), whole(0), beta=real(0.5), temperature=real(2)),
        PF.linear_cross_entropy(x, x, labels, label_smoothing=real(0.25), max_bytes=whole(2**20), **loss),
    )


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "compiled", "vmap"])
@pytest.mark.parametrize("kinds", [(np.float64, np.int64), (np.float32, np.int32), (torch.tensor, torch.tensor)])
def test_an_option_may_be_a_numpy_or_tensor_scalar(kinds, way):
    x, labels = randn(3, 5), torch.arange(3)
    reals = {value: kinds[0](float(value)) for value in (2**-60, 0.25, 0.5, 2, 4)}
    wholes = {value: kinds[1](value) for value in (0, 1, 2**20)}

    def call(x):
        return with_options(lambda value: reals[value], lambda value: wholes[value], x, labels)

    torch.compiler.reset()
    if way == "vmap":
        found = [one[0] for one in torch.vmap(call, randomness="same")(x[None])]
    else:
        found = (torch.compile(call, backend="aot_eager") if way == "compiled" else call)(x)
    torch.testing.assert_close(tuple(found), with_options(float, int, x, labels))


@pytest.mark.slow
def test_numpy_options_of_modules_keep_one_graph():
    def loss(library):
        norm = library.LayerNorm(np.int64(5), np.float64(0.5), dtype=torch.float64)
        criterion = library.CrossEntropyLoss(ignore_index=np.int64(1), label_smoothing=np.float64(0.5))
        return lambda x, labels: criterion(norm(x), labels)

    torch.compiler.reset()
    x, labels, compiled = randn(3, 5), torch.arange(3), partial(torch.compile, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(loss(PF))(x, labels), loss(STOCK)(x, labels))
    assert compiled(PF.Dropout(np.float64(0.5)))(torch.ones(99)).unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda library, x, y: library.cross_entropy(x, y + 3), "target holds 5"),
        (lambda library, x, y: library.cross_entropy(x, y - 1, label_smoothing=0.1), "target holds -1"),
        (lambda library, x, y: library.cross_entropy(x, y[:2]), "target has shape"),
        (lambda library, x, y: library.cross_entropy(x, y[:, None]), "target has shape"),
        (lambda library, x, y: library.cross_entropy(x[0], y), "target has shape"),
        (lambda library, x, y: library.cross_entropy(randn(2, 5, 100), torch.full((2, 5), 50)), "target has shape"),
        (lambda library, x, y: library.cross_entropy(x, y.double()), "target has dtype"),
        (lambda library, x, y: library.cross_entropy(x, y > 0), "target has dtype"),
        (lambda library, x, y: library.cross_entropy(y, x), "input has dtype"),
        (lambda library, x, y: library.cross_entropy(x.long(), y), "input has dtype"),
        (lambda library, x, y: library.cross_entropy(x, y, x[:, 0]), "weight has shape"),
        (lambda library, x, y: library.cross_entropy(x, y, x[0].requires_grad_()), "weight requires grad"),
        (lambda library, x, y: library.cross_entropy(x, y, reduction="max"), "reduction"),
        (lambda library, x, y: library.cross_entropy(x, y, label_smoothing=2.0), "label_smoothing"),
        (lambda library, x, y: library.cross_entropy(x[0, 0], y[0]), "shape"),
        (lambda library, x, y: library.softmax(x, 2), "dim=2"),
        (lambda library, x, y: library.softmax(x, 1.0), "dim must be"),
        (lambda library, x, y: library.log_softmax(y, 0), "input has dtype"),
        (lambda library, x, y: library.logsumexp(x, (1, -1)), "twice"),
        (lambda library, x, y: library.logsumexp(x), "needs dim"),
        (lambda library, x, y: library.logsumexp(x, 1, out=y), "out has dtype"),
        (lambda library, x, y: library.dropout(x, -0.1), "p must be"),
        (lambda library, x, y: library.dropout(y), "input has dtype"),
        (lambda library, x, y: library.layer_norm(x, (3,)), "input has shape"),
        (lambda library, x, y: library.layer_norm(x, (5,), None, x), "bias has shape"),
        (lambda library, x, y: library.rms_norm(y, (3,)), "input has dtype"),
    ],
)
def test_errors_are_of_pytorchs_types_and_name_its_parameters(call, message):
    x, labels = randn(3, 5), torch.arange(3)
    with pytest.raises(Exception) as theirs:
        call(STOCK, x, labels)
    with pytest.raises(theirs.type, match=message) as ours:
        call(PF, x, labels)
    assert isinstance(pickle.loads(pickle.dumps(ours.value)), polyops.PolyopsError)
    assert isinstance(ours.value, IndexError) == isinstance(theirs.value, IndexError) or "twice" in message


def test_a_bad_label_is_an_index_error_however_the_loss_runs():
    x, labels = randn(3, 5).requires_grad_(), torch.tensor([0, 1, 5])
    torch.compiler.reset()
    for call in (
        lambda: PF.cross_entropy(x * 1, labels, overwrite_logits=True),
        lambda: PF.token_logprobs(x, labels),
        lambda: PF.linear_cross_entropy(x, x, labels),
        lambda: torch.func.jvp(lambda x: PF.cross_entropy(x, labels), (x,), (x,)),
        torch.compile(lambda: PF.cross_entropy(x, labels), backend="aot_eager", fullgraph=True),
    ):
        with pytest.raises(IndexError):
            call()


@pytest.mark.parametrize("kind", [PF.CrossEntropyLoss, PF.TokenLogprobs])
def test_a_deep_copy_shares_only_the_group(kind):
    module = kind(group=threading.Lock())  # which cannot be copied either
    module.register_buffer("extra", torch.ones(3))
    module.itself = [module]
    copied, again = copy.deepcopy([module, module])
    assert copied is again is copied.itself[0] is not module
    assert copied.group is module.group
    assert copied.extra is not module.extra
