"""The drop-ins on PyTorch's own OpInfo and ModuleInfo samples, which are read from the installed package."""

import copy
import functools
import itertools

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")  # PyTorch's samples import it
import torch.nn.functional as F  # noqa: E402
from torch.overrides import TorchFunctionMode  # noqa: E402

import polyops.torch as PF  # noqa: E402

pytestmark = [
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
    pytest.mark.filterwarnings("ignore"),
]

# By the OpInfo's name: ours, and PyTorch's.
FUNCTIONS = {
    "softmax": (PF.softmax, F.softmax),
    "log_softmax": (PF.log_softmax, F.log_softmax),
    "logsumexp": (PF.logsumexp, torch.logsumexp),
    "nn.functional.dropout": (PF.dropout, F.dropout),
    "nn.functional.cross_entropy": (PF.cross_entropy, F.cross_entropy),
    "nn.functional.layer_norm": (PF.layer_norm, F.layer_norm),
    "nn.functional.rms_norm": (PF.rms_norm, F.rms_norm),
}
MODULES = ["Softmax", "LogSoftmax", "CrossEntropyLoss", "LayerNorm", "RMSNorm"]
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@functools.cache
def databases():
    with torch.backends.__allow_nonbracketed_mutation():  # importing them would freeze PyTorch's flags for good
        from torch.testing._internal import common_methods_invocations, common_modules
    return common_methods_invocations.op_db, {one.module_cls: one for one in common_modules.module_db}


def op_samples(name, device, dtype):
    infos = [info for info in databases()[0] if info.name == name and info.supports_dtype(dtype, device)]
    torch.manual_seed(0)
    return [sample for info in infos for sample in info.reference_inputs(device, dtype)]


class Flat:
    """A call as a function of the tensors that have derivatives. Every call draws the same random numbers."""

    def __init__(self, ours, theirs, args, kwargs):
        self.functions, self.names = (ours, theirs), list(kwargs)
        self.values = [*args, *kwargs.values()]
        # PyTorch has no derivative for the weight of a class.
        self.positions = [
            position
            for position, value in enumerate(self.values)
            if torch.is_tensor(value)
            and (position == 0 or value.is_floating_point() or value.is_complex())
            and not (ours is PF.cross_entropy and position > 1)
        ]
        self.inputs = tuple(self.values[position].detach() for position in self.positions)

    def call(self, function, inputs):
        values, count = list(self.values), len(self.values) - len(self.names)
        for position, value in zip(self.positions, inputs, strict=True):
            values[position] = value
        torch.manual_seed(0)
        return function(*values[:count], **dict(zip(self.names, values[count:], strict=True)))

    def ours(self, *inputs):
        return self.call(self.functions[0], inputs)

    def theirs(self, *inputs):
        return self.call(self.functions[1], inputs)


class Widening(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wide(value):
            return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

        return function(*map(wide, args), **{name: wide(value) for name, value in (kwargs or {}).items()})


def assert_like(found, expected, flat, tolerance=1e-10):
    if flat.functions[0] is PF.dropout:  # the pattern is polyops' own
        assert found.shape == expected.shape
        expected = torch.where((found != 0) & (expected != 0), expected, found)
    elif "entropy" in str(flat.functions).lower():  # a mean over nothing is 0
        expected = expected.masked_fill(expected.isnan() & (found == 0), 0)
    torch.testing.assert_close(found, expected.to(found.dtype), rtol=tolerance, atol=tolerance, equal_nan=True)


def check_values(flat):
    found, expected = flat.ours(*flat.inputs), flat.theirs(*flat.inputs)
    is_widened = flat.functions[0] is PF.cross_entropy and expected.itemsize == 2
    assert found.dtype == (torch.float32 if is_widened else expected.dtype)
    assert found.is_contiguous() == expected.is_contiguous()
    if flat.functions[0] is not PF.dropout:
        with Widening():
            expected = flat.theirs(*flat.inputs)
    assert_like(found, expected, flat, TOLERANCES.get(found.dtype, 2e-5))


def check_gradients(flat):
    inputs = [one.clone().requires_grad_() for one in flat.inputs]
    is_random = flat.functions[0] is PF.dropout  # with a tangent it draws PyTorch's pattern, and else its own
    assert torch.autograd.gradcheck(
        flat.ours, inputs, fast_mode=True, check_batched_grad=True, check_forward_ad=not is_random
    )


def check_second_derivatives(flat):
    inputs = [one.clone().requires_grad_() for one in flat.inputs]
    is_random = flat.functions[0] is PF.dropout
    assert torch.autograd.gradgradcheck(
        flat.ours, inputs, fast_mode=True, check_batched_grad=True, check_fwd_over_rev=not is_random
    )


def check_forward_mode(flat):
    inputs = tuple(one.contiguous() for one in flat.inputs)
    tangents = tuple(torch.randn_like(one) for one in inputs)
    found, expected = (torch.func.jvp(function, inputs, tangents) for function in (flat.ours, flat.theirs))
    assert_like(found[0], expected[0], flat)
    assert_like(found[1], expected[1], flat)
    assert torch.equal(found[0] == 0, found[1] == 0) or flat.functions[0] is not PF.dropout


def check_vmap(flat):
    for batched in itertools.product([0, None], repeat=len(flat.inputs)):
        if 0 in batched:
            pairs = list(zip(flat.inputs, batched, strict=True))
            batch = [torch.stack([one, one / 2]) if dim == 0 else one for one, dim in pairs]
            second = [one / 2 if dim == 0 else one for one, dim in pairs]
            found = torch.vmap(flat.ours, batched, randomness="same")(*batch)
            assert_like(found, torch.stack([flat.theirs(*flat.inputs), flat.theirs(*second)]), flat)


CHECKS = pytest.mark.parametrize(
    "check", [check_values, check_gradients, check_second_derivatives, check_forward_mode, check_vmap]
)


def flat_samples(name, device, dtype):
    samples = op_samples(name, device, dtype)
    return [Flat(*FUNCTIONS[name], (sample.input, *sample.args), sample.kwargs) for sample in samples]


@pytest.mark.parametrize("step", [pytest.param(50, id="one"), pytest.param(1, id="all", marks=pytest.mark.slow)])
@CHECKS
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, check, step, device):
    samples = flat_samples(name, device, torch.float64)[::step]
    assert samples
    for flat in samples:
        # The logarithm of an empty sum is infinite, and so has no derivative to compare.
        if check in (check_values, check_vmap) or not flat.theirs(*flat.inputs).isinf().any():
            check(flat)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_of_other_dtypes(name, device):
    dtypes = (torch.float32, torch.float16, torch.bfloat16, torch.complex128, torch.int64, torch.bool)
    samples = [flat for dtype in dtypes for flat in flat_samples(name, device, dtype)]
    assert samples
    for flat in samples:
        check_values(flat)


def _as_function(module, names):
    def call(*values):
        count = len(values) - len(names)
        return torch.func.functional_call(module, dict(zip(names, values[count:], strict=True)), values[:count])

    call.__qualname__ = type(module).__name__
    return call


def built(kind, sample, device):
    arguments = copy.deepcopy(sample.constructor_input)
    return kind(*arguments.args, **arguments.kwargs).to(device, torch.float64)


@pytest.mark.slow
@CHECKS
@pytest.mark.parametrize("name", MODULES)
def test_modules(name, check, device):
    info = databases()[1][getattr(torch.nn, name)]
    torch.manual_seed(0)
    samples = info.module_inputs_func(info, device=device, dtype=torch.float64, requires_grad=False, training=True)
    assert samples
    for sample in samples:
        modules = [built(getattr(library, name), sample, device) for library in (PF, torch.nn)]
        parameters = {name: torch.randn_like(value) for name, value in modules[0].named_parameters()}
        functions = [_as_function(module, list(parameters)) for module in modules]
        check(Flat(*functions, (*sample.forward_input.args, *parameters.values()), {}))


def test_errors_are_of_pytorchs_types(device):
    (rms_norm,) = (info for info in databases()[0] if info.name == "nn.functional.rms_norm")
    for error in rms_norm.error_inputs(device):
        with pytest.raises(error.error_type):
            PF.rms_norm(error.sample_input.input, *error.sample_input.args, **error.sample_input.kwargs)


def test_cross_entropys_errors_are_of_pytorchs_types(device):
    loss = databases()[1][torch.nn.CrossEntropyLoss]
    if loss.module_error_inputs_func is None:
        pytest.skip("this PyTorch has no samples of its errors")
    for error in loss.module_error_inputs_func(loss, device, torch.float64, requires_grad=False, training=True):
        sample = error.module_error_input
        with pytest.raises(error.error_type):
            built(PF.CrossEntropyLoss, sample, device)(*sample.forward_input.args)
