"""softmax, log_softmax, logsumexp and their gradients."""

from typing import Any

from polyops.dispatch import Array, dispatch
from polyops.inference import softmax as infer
from polyops.shapes import Axis


def softmax(
    x: Array,
    axis: Axis = -1,
    *,
    algorithm: str = "accurate",
    scale: float = 1.0,
    where: Array = None,
    causal: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """exp(z) / sum(exp(z)) over `axis`, for z = scale * (x - max(x)). A tuple of axes is normalised jointly.

    `algorithm` is "accurate"; "fast", which subtracts no maximum and can overflow; or "log", which is
    `log_softmax`. `where` (boolean, broadcast) keeps the elements under True. `causal` keeps column j of
    row i when j <= i + columns - rows, and needs the last axis.

    -inf gives exactly 0. A row holding NaN or +inf, or only -inf, is NaN. What is masked gives 0 and
    affects nothing else, so a row with nothing kept is all zeros.

    >>> ops.softmax([0.0, np.log(3), -np.inf])
    array([0.25, 0.75, 0.  ])
    """
    options = (axis, algorithm, scale, causal, dtype)
    return dispatch(("softmax", infer.softmax, options, device, backend), (x, where), out)


def softmax_grad(
    y: Array,
    dy: Array,
    axis: Axis = -1,
    *,
    algorithm: str = "accurate",
    scale: float = 1.0,
    where: Array = None,
    causal: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """scale * y * (dy - sum(dy * y)), where `y` is the result of `softmax`. It is 0 wherever that masked.

    With `algorithm="log"` it is `log_softmax_grad`.

    >>> ops.softmax_grad([0.25, 0.75], [1.0, 0.0])
    array([ 0.1875, -0.1875])
    """
    options = (axis, algorithm, scale, causal, dtype)
    return dispatch(("softmax_grad", infer.softmax_grad, options, device, backend), (y, dy, where), out)


def log_softmax(
    x: Array,
    axis: Axis = -1,
    *,
    scale: float = 1.0,
    where: Array = None,
    causal: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """z - log(sum(exp(z))) over `axis`, for z = scale * (x - max(x)). The keywords are those of `softmax`.

    Results near 0 keep their relative precision. -inf and masked elements give -inf. A row holding NaN or
    +inf, or only -inf, is NaN.

    >>> ops.log_softmax([0.0, -18.0, -18.0]).round(11)
    array([-3.046e-08, -1.800e+01, -1.800e+01])
    """
    options = (axis, None, scale, causal, dtype)
    return dispatch(("log_softmax", infer.softmax, options, device, backend), (x, where), out)


def log_softmax_grad(
    y: Array,
    dy: Array,
    axis: Axis = -1,
    *,
    scale: float = 1.0,
    where: Array = None,
    causal: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """scale * (dy - exp(y) * sum(dy)), where `y` is the result of `log_softmax`.

    It is 0 wherever that masked, and `dy` there is left out of the sum.

    >>> ops.log_softmax_grad(np.log([0.25, 0.75]), [1.0, 0.0])
    array([ 0.75, -0.75])
    """
    options = (axis, None, scale, causal, dtype)
    return dispatch(("log_softmax_grad", infer.softmax_grad, options, device, backend), (y, dy, where), out)


def logsumexp(
    x: Array,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: Array = None,
    b: Array = None,
    return_sign: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """log(sum(b * exp(x))) over `axis`, without overflow, of the elements where `where` is True.

    Of nothing, or of only -inf, it is -inf. With a +inf it is +inf, and with a NaN it is NaN.

    The weights `b` broadcast to the shape of `x`, and default to 1. What lies under a zero weight affects
    nothing. A negative sum gives NaN; with `return_sign` the results are log(abs(sum)) and the sum's sign:
    1, 0, -1 or NaN. With weights, `dtype` may be any float dtype, and float64 ones are summed in float64.

    >>> ops.logsumexp([1000.0, 1000.0]).round(6)
    np.float64(1000.693147)
    >>> ops.logsumexp([1000.0, 1000.0, np.nan], b=[1, -2, 0], return_sign=True)
    (np.float64(1000.0), np.float64(-1.0))
    """
    if b is None and return_sign is False:
        request = ("logsumexp", infer.logsumexp, (axis, keepdims, dtype), device, backend)
        return dispatch(request, (x, where), out)
    options = (axis, keepdims, return_sign, dtype)
    return dispatch(("logsumexp", infer.weighted_logsumexp, options, device, backend), (x, where, b), out)


def logsumexp_grad(
    x: Array,
    dy: Array,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: Array = None,
    b: Array = None,
    return_sign: bool = False,
    device: str | None = None,
    backend: str | None = None,
    out: Array = None,
    dtype: Any = None,
) -> Array:
    """dy * softmax(x), where `dy` has the shape of `logsumexp`'s result or is a scalar.

    It is 0 for masked elements and for a row of only -inf, and NaN for a row holding NaN or +inf.

    With weights it is dy * b * exp(x) / sum(b * exp(x)): 0 under a zero weight, and not finite where the
    terms cancel exactly. `return_sign` is accepted, as the forward op's keywords are, and changes nothing.

    >>> ops.logsumexp_grad([0.0, np.log(3)], 2.0)
    array([0.5, 1.5])
    >>> ops.logsumexp_grad([0.0, 0.0], 1.0, b=[3, -1])
    array([ 1.5, -0.5])
    """
    if b is None and return_sign is False:
        request = ("logsumexp_grad", infer.logsumexp_grad, (axis, keepdims, dtype), device, backend)
        return dispatch(request, (x, dy, where), out)
    options = (axis, keepdims, return_sign, dtype)
    weighted = ("logsumexp_grad", infer.weighted_logsumexp_grad, options, device, backend)
    return dispatch(weighted, (x, dy, where, b), out)
