"""Each op as a careful user of another library would write it. A function of None means that it has none."""

import numpy as np
import torch
from torch.nn import functional

RATIO = 0.1
LOSS_SCALE = 1024.0
NEEDS_AUTOGRAD = (
    "cross_entropy_grad",
    "cross_entropy_and_grad",
    "token_logprobs_grad",
    "causal_softmax_dropout_and_grad",
)


def _array_function(xp, special, case):
    """What can be written alike for NumPy, CuPy, PyTorch and JAX. `special` has the softmax family."""
    axis, op = case.axis, case.op
    axes = tuple(range(len(case.shape))) if axis is None else axis

    def total(values):
        return xp.sum(values, axis=axes, keepdims=True)

    def spread(dy):
        return dy.reshape([1 if axis is None or d == axis % len(case.shape) else n for d, n in enumerate(case.shape)])

    def extremum_grad(x, dy):
        ties = x == getattr(xp, "a" + op[:3])(x, axis=axes, keepdims=True)
        return xp.where(ties, spread(dy) / xp.sum(ties, axis=axes, keepdims=True, dtype=x.dtype), 0)

    def filled(values):
        values = xp.broadcast_to(spread(values), case.shape)
        return values.contiguous() if xp is torch else values.copy()

    return {
        "softmax": lambda x: special.softmax(x, axis),
        "log_softmax": lambda x: special.log_softmax(x, axis),
        "logsumexp": lambda x: special.logsumexp(x, axis),
        "softmax_grad": lambda y, dy: y * (dy - total(y * dy)),
        "log_softmax_grad": lambda y, dy: dy - xp.exp(y) * total(dy),
        "logsumexp_grad": lambda x, dy: special.softmax(x, axis) * spread(dy),
        "sum": lambda x: xp.sum(x, axis=axes),
        "mean": lambda x: xp.mean(x, axis=axes),
        "sum_squares": lambda x: xp.sum(x * x, axis=axes),
        "max": lambda x: xp.amax(x, axis=axes),
        "min": lambda x: xp.amin(x, axis=axes),
        "sum_grad": lambda x, dy: filled(dy),
        "mean_grad": lambda x, dy: filled(dy / case.length),
        "sum_squares_grad": lambda x, dy: x * spread(2 * dy),
        "max_grad": extremum_grad,
        "min_grad": extremum_grad,
    }.get(op)


def torch_softmax(x, causal):
    if causal:
        x = x.masked_fill(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1), -torch.inf)
    return torch.softmax(x, -1)


def torch_function(case, compiled=False):
    axis, op = case.axis, case.op
    build = (lambda function: torch.compile(function, dynamic=False)) if compiled else lambda function: function

    def widened(x):  # as training code does, for a loss in float32
        return x.float() if x.itemsize == 2 else x

    def loss(x, labels):
        if axis == 0:
            x, labels = x[None], labels[None]
        return functional.cross_entropy(widened(x), labels)

    def logprobs(x, ids):
        logp = torch.log_softmax(widened(x), -1)
        return logp.gather(-1, ids[..., None])[..., 0], -(logp.exp() * logp).sum(-1)

    def differentiated(forward, upstream, with_value):
        forward = build(forward)

        def run(x, other):
            value = forward(x := x.detach().requires_grad_(), other)
            (gradient,) = torch.autograd.grad(value, x, upstream(value, other))
            return (value.detach(), gradient) if with_value else gradient

        return run

    if op.startswith("cross_entropy_"):
        return differentiated(loss, lambda value, _: torch.full_like(value, LOSS_SCALE), "and" in op)
    if op == "token_logprobs_grad":
        return differentiated(
            lambda x, ids: -functional.cross_entropy(widened(x), ids, reduction="none"),
            lambda value, _: torch.ones_like(value),
            False,
        )
    if op == "causal_softmax_dropout_and_grad":
        return differentiated(lambda x, _: functional.dropout(torch_softmax(x, True), RATIO), lambda _, dy: dy, True)
    own = {
        "softmax_grad": lambda y, dy: torch._softmax_backward_data(dy, y, axis, y.dtype),
        "log_softmax_grad": lambda y, dy: torch._log_softmax_backward_data(dy, y, axis, y.dtype),
        "dropout": lambda x: functional.dropout(x, RATIO),
        "softmax_dropout": lambda x: functional.dropout(torch.softmax(x, -1), RATIO),
        "cross_entropy": loss,
        "token_logprobs": logprobs,
    }
    function = own.get(op) or _array_function(torch, torch, case)
    return function and build(function)


def numpy_function(case, xp=np):
    """With SciPy; or, given CuPy, with its counterparts."""
    if xp is np:
        from scipy import special
    else:
        from cupyx.scipy import special
    generator = xp.random.default_rng(0)
    if case.op == "dropout":
        return lambda x: x * (generator.random(x.shape, dtype=np.float32) >= RATIO) / x.dtype.type(1 - RATIO)
    if case.op == "sum_squares" and xp is np and case.axis is None and not case.view:
        return lambda x: np.vdot(x, x)
    if case.op == "sum_squares" and xp is np:
        return lambda x: np.einsum("...i,...i", *[np.moveaxis(x, case.axis, -1)] * 2)
    return _array_function(xp, special, case)


def jax_function(case):
    import jax
    from jax import numpy as jnp

    # Its quickest generator: the default, threefry, is several times slower.
    axis, key = case.axis, jax.random.key(0, impl="rbg")

    def dropout(x, key):
        return jnp.where(jax.random.bernoulli(key, jnp.float32(1 - RATIO), x.shape), x / (1 - RATIO), 0)

    def picked(x, labels):
        logp = jax.nn.log_softmax(x.astype(jnp.promote_types(x.dtype, "float32")), axis)
        return jnp.take_along_axis(logp, jnp.expand_dims(labels, axis), axis).squeeze(axis), logp

    def loss(x, labels):
        return -picked(x, labels)[0].mean()

    def logprobs(x, ids):
        logprob, logp = picked(x, ids)
        return logprob, -(jnp.exp(logp) * logp).sum(-1)

    def loss_and_gradient(x, labels):
        value, pull_back = jax.vjp(lambda x: loss(x, labels), x)
        return value, pull_back(jnp.full_like(value, LOSS_SCALE))[0]

    if case.op in ("dropout", "softmax_dropout"):
        jitted = jax.jit(dropout if case.op == "dropout" else lambda x, key: dropout(jax.nn.softmax(x), key))
        return lambda x: jitted(x, key)
    function = {
        "cross_entropy": loss,
        "cross_entropy_grad": lambda x, labels: loss_and_gradient(x, labels)[1],
        "cross_entropy_and_grad": loss_and_gradient,
        "token_logprobs": logprobs,
        "token_logprobs_grad": jax.grad(lambda x, ids: picked(x, ids)[0].sum()),
    }.get(case.op) or _array_function(jnp, jax.nn, case)
    return function and jax.jit(function)


def onnx_function(case):
    import onnxruntime
    from onnx import helper

    reductions = {
        "logsumexp": "LogSumExp",
        "sum": "Sum",
        "mean": "Mean",
        "sum_squares": "SumSquare",
        "max": "Max",
        "min": "Min",
    }
    kind, constants = helper.np_dtype_to_tensor_dtype(np.dtype(case.dtype)), []
    if case.op in reductions:
        axes = range(len(case.shape)) if case.axis is None else [case.axis]
        constants = [helper.make_tensor("axes", helper.TensorProto.INT64, [len(axes)], axes)]
        node = helper.make_node("Reduce" + reductions[case.op], ["x", "axes"], ["y"], keepdims=0)
    elif case.op in ("softmax", "log_softmax"):
        node = helper.make_node("Softmax" if case.op == "softmax" else "LogSoftmax", ["x"], ["y"], axis=case.axis)
    else:
        return None
    ends = [[helper.make_tensor_value_info(name, kind, shape)] for name, shape in (("x", case.shape), ("y", None))]
    graph = helper.make_graph([node], case.op, *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]
