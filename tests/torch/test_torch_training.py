"""polyops.torch under the compiler, autocast, activation checkpointing and CUDA graphs."""

import contextlib
from functools import partial

import pytest

import polyops
from polyops import ops

torch = pytest.importorskip("torch")
P = pytest.importorskip("polyops.torch")
F = torch.nn.functional
checkpointing = pytest.importorskip("torch.utils.checkpoint")
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def compiled(request):
    torch.compiler.reset()
    return partial(torch.compile, backend=request.param, fullgraph=True)


def leaf(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def ones(device):
    return torch.ones(4096, device=device, dtype=torch.float64, requires_grad=True)


def ours(x, labels, weight, overwrite=True):
    return (
        P.softmax(x, 1),
        P.log_softmax(x, -1),
        P.logsumexp(x, 1),
        P.cross_entropy(x * 2, labels, weight, label_smoothing=0.25, overwrite_logits=overwrite),
        P.cross_entropy(x, x.cos().abs(), reduction="none"),
        P.token_logprobs(x, labels, temperature=0.5),
        P.token_logprobs(x, labels, return_entropy=True)[1],
    )


def theirs(x, labels, weight):
    return (
        F.softmax(x, 1),
        F.log_softmax(x, -1),
        torch.logsumexp(x, 1),
        F.cross_entropy(x * 2, labels, weight, label_smoothing=0.25),
        F.cross_entropy(x, x.cos().abs(), reduction="none"),
        -F.cross_entropy(x / 0.5, labels, reduction="none"),
        torch.distributions.Categorical(logits=x).entropy(),
    )


def inputs(rows, device):
    labels = torch.randint(5, (rows,), device=device)
    return leaf(rows, 5, device=device), labels, torch.rand(5, device=device, dtype=torch.float64)


def assert_matches_pytorch(function, arguments):
    found, expected = function(*arguments), theirs(*arguments)
    upstream = [torch.randn_like(result) for result in expected]
    gradients = [torch.autograd.grad(results, arguments[0], upstream) for results in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), rtol=1e-10, atol=1e-13)


def test_gradcheck(device):
    x, labels, weight = inputs(3, device)

    def seeded_dropout(x):
        torch.manual_seed(0)
        return P.dropout(x)

    # gradcheck runs backward many times, which overwritten logits do not allow.
    assert torch.autograd.gradcheck(lambda x: (*ours(x, labels, weight, False), seeded_dropout(x)), x)


def test_one_graph_for_any_batch_size(compiled, device):
    function = compiled(ours, dynamic=True)
    assert_matches_pytorch(function, inputs(3, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_pytorch(function, inputs(7, device))


def test_compiled_modules(compiled, device):
    model = torch.nn.Sequential(P.Dropout(0.5), P.LogSoftmax(1), P.Softmax(1)).eval()
    x, labels, weight = inputs(3, device)
    criterion = P.CrossEntropyLoss(weight)
    found = compiled(lambda x: criterion(model(x), labels))(x)
    torch.testing.assert_close(found, F.cross_entropy(x.softmax(1), labels, weight), rtol=1e-12, atol=0)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_dropout(checkpointed, compiled, device):
    def twice(library):
        def plain(x):
            return library.dropout(x), library.dropout(x.clone(), inplace=True)

        return compiled((lambda x: checkpointing.checkpoint(plain, x, use_reentrant=False)) if checkpointed else plain)

    def follows_manual_seed(function):
        patterns = [(torch.manual_seed(1), function(x)[0])[1] for _ in range(2)]
        return torch.equal(*patterns)

    x, function = ones(device), twice(P)
    (first, second), (later, _) = function(x), function(x)
    # A compiled checkpoint on a GPU may keep a generator of its own, which reseeding does not reach.
    assert follows_manual_seed(function) or (checkpointed and not follows_manual_seed(twice(F)))
    assert not torch.equal(first, second)
    assert not torch.equal(first, later)
    (first + 3 * second).sum().backward()
    assert torch.equal(x.grad, first + 3 * second)


@pytest.mark.slow
def test_ops_break_the_graph_and_stay_right():
    def function(x, labels):
        y, _ = ops.dropout(ops.softmax(x * 2), 0.0)
        return ops.cross_entropy(y + 1, labels)

    x, labels = leaf(300, 300), torch.arange(300)  # large enough for the pool of host memory
    found, expected = (
        torch.compile(function, backend="aot_eager")(x, labels),
        F.cross_entropy((x * 2).softmax(1), labels),
    )
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0)
    torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))


@pytest.mark.parametrize(
    "name", ["softmax", "logsumexp", "dropout", "cross_entropy", "token_logprobs", "kl_divergence"]
)
def test_opcheck(name, device):
    x, labels, weight = inputs(3, device)
    y, dy = x.detach(), torch.randn(3, device=device, dtype=torch.float64)
    forward, backward = {
        "softmax": ((x, None, [1], "log", 1.0, False, None), (y, y, None, [1], "log", 1.0, False, None)),
        "logsumexp": ((x, None, None, [1], False, False, None), (y, dy, None, None, [1], False, False, None)),
        "dropout": ((x, torch.tensor(7, device=device), 0.5, None), None),
        "cross_entropy": (
            (x, labels, weight, 1, -100, 0.1, 9.0, 0.01, "mean", None),
            (y, labels, weight, dy, None, 1, -100, 0.1, 9.0, 0.01, "none", True, 1.0, None),
        ),
        "token_logprobs": (
            (x, labels, None, 0.5, None, -100, True, None),
            (y, labels, None, dy, dy, 0.5, None, -100, None),
        ),
        "kl_divergence": (
            (x, y.flip(1), None, 1, 0.0, 2.0, None, None, "mean", None),
            (y, y.flip(1), None, dy, None, 1, 0.0, 2.0, None, None, "none", 1.0, None),
        ),
    }[name]
    reports = [torch.library.opcheck(getattr(torch.ops.polyops, name).v2, forward)]
    if backward:
        reports.append(torch.library.opcheck(getattr(torch.ops.polyops, f"{name}_grad").v2, backward))
    assert {outcome for report in reports for outcome in report.values()} == {"SUCCESS"}


def test_eager_calls_skip_the_dispatcher():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sum(result.sum() for result in ours(*inputs(3, "cpu"))).backward()
    names = {event.name for event in profile.events()}
    assert "Polyops" in names
    assert not [name for name in names if name.startswith("polyops::")]


@pytest.mark.parametrize("dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.slow), torch.float64])
def test_meta_tensors_give_the_real_shapes_and_dtypes(dtype):
    x, labels, _ = inputs(3, "cpu")
    x = x.detach().to(dtype)
    real, meta = ours(x, labels, None), ours(x.to("meta"), labels.to("meta"), None)
    assert [(one.shape, one.dtype) for one in meta] == [(one.shape, one.dtype) for one in real]


def test_a_trace_holds_the_calls():
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda x: P.softmax(x, 1))(leaf(3, 5).detach())
    torch.testing.assert_close(graph(x := leaf(3, 5)), x.softmax(1), rtol=1e-12, atol=0)


def test_the_operators_drop_no_gradient():
    x, labels, weight = inputs(3, "cpu")
    with FlopCounterMode(display=False):  # any dispatch mode
        assert torch.autograd.gradgradcheck(lambda x: ours(x, labels, weight), x, fast_mode=True)
        with pytest.raises(polyops.ArgumentError, match="weight requires grad"):
            P.cross_entropy(x, labels, weight.requires_grad_())


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_autocast_gives_pytorchs_dtypes(is_compiled, device):
    layer, x = torch.nn.Linear(4, 5, device=device), torch.randn(3, 4, device=device)
    labels = torch.arange(3, device=device)

    def results(functional, logsumexp):
        with torch.autocast(device, torch.bfloat16):
            z = layer(x)
            loss = functional.cross_entropy(z, labels)
            return functional.softmax(z, 1), functional.log_softmax(z, 1), logsumexp(z, 1), loss

    function = torch.compile(results, backend="aot_eager", fullgraph=True) if is_compiled else results
    found, expected = function(P, P.logsumexp), results(F, torch.logsumexp)
    torch.testing.assert_close(found, expected, rtol=2**-6, atol=0)
    gradients = [torch.autograd.grad(one[-1], layer.bias) for one in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=2**-6, atol=2**-8)


def _saving_everything():
    policy = checkpointing.CheckpointPolicy.MUST_SAVE
    return checkpointing.create_selective_checkpoint_contexts(lambda *_, **__: policy)


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": _saving_everything},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("dropout", [P.dropout, lambda x: ops.dropout(x)[0]], ids=["front_end", "ops"])
def test_checkpointing_replays_the_pattern(kind, dropout, device):
    x = ones(device)
    # The square's backward needs the pattern again. Its derivative, 2 * 2 * 2 / 2, equals its value.
    y = checkpointing.checkpoint(lambda x: dropout(x) ** 2, x, **CHECKPOINTS[kind])
    dropout(x)
    y.backward(torch.full_like(y, 0.5))
    assert set(y.tolist()) == {0, 4}
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing_an_overwriting_loss(kind, device):
    x, labels, _ = inputs(3, device)

    def loss(x):
        return P.cross_entropy(x * 2, labels, overwrite_logits=True)

    (checkpointing.checkpoint(loss, x, **CHECKPOINTS[kind]) / 3).backward()
    (expected,) = torch.autograd.grad(F.cross_entropy(x * 2, labels) / 3, x)
    torch.testing.assert_close(x.grad, expected, rtol=1e-11, atol=0)


def test_a_checkpoint_keeps_logits_that_another_node_needs():
    x, labels, _ = inputs(3, "cpu")

    def loss(x):
        return P.cross_entropy(x.tanh(), labels, overwrite_logits=True)

    checkpointing.checkpoint(loss, x, use_reentrant=False).backward()
    (expected,) = torch.autograd.grad(F.cross_entropy(x.tanh(), labels), x)
    torch.testing.assert_close(x.grad, expected, rtol=1e-11, atol=0)


def captured(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return graph, results


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [P.dropout, lambda x: ops.dropout(x)[0]], ids=["front_end", "ops"])
def test_each_replay_of_a_cuda_graph_has_a_new_pattern(dropout):
    def step():
        x = ones("cuda")
        y = dropout(x)
        return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]

    graph, (y, gradient) = captured(step)
    patterns = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        assert set(y.tolist()) == {0, 2}
        assert torch.equal(gradient, y)
        patterns.append(y.tolist())
    assert patterns[0] == patterns[2] != patterns[1]


@pytest.mark.gpu
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_captured_loss_reads_its_inputs_at_each_replay(overwrite):
    values, labels, _ = inputs(3, "cuda")
    values, scale = values.detach(), torch.ones((), device="cuda", dtype=torch.float64)

    def step(cross_entropy):
        x = values.clone().requires_grad_()
        loss = cross_entropy(x, labels)
        return loss.detach(), torch.autograd.grad(loss, x, scale)[0]

    graph, found = captured(lambda: step(partial(P.cross_entropy, overwrite_logits=overwrite)))
    for dy in (1.0, 0.3):
        values.normal_()
        labels.random_(5)
        scale.fill_(dy)
        graph.replay()
        torch.testing.assert_close(found, step(F.cross_entropy), rtol=1e-11, atol=0)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_compilers_cuda_graphs_have_new_patterns():
    function, patterns = torch.compile(P.Dropout(), mode="reduce-overhead", fullgraph=True), set()
    for _ in range(5):
        y = function(x := ones("cuda"))
        patterns.add(tuple(values := y.tolist()))
        y.sum().backward()
        assert x.grad.tolist() == values
    assert len(patterns) == 5


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_mode_around_one_pass_of_a_checkpoint_keeps_the_pattern(watched, reentrant, device):
    def during(name):
        return FlopCounterMode(display=False) if name == watched else contextlib.nullcontext()

    x = ones(device)
    with during("forward"):
        y = checkpointing.checkpoint(lambda x: P.dropout(x) ** 2 / 2, x, use_reentrant=reentrant)
    with during("backward"):
        y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_compiled_sampling_draws_the_tokens_of_the_op(compiled, device):
    logits, top_p = leaf(64, 50, device=device), torch.linspace(0.5, 1, 64, device=device)
    options = {"temperature": 0.8, "top_k": 20, "top_p": top_p, "where": logits[0] > -1}
    draw = compiled(partial(P.sample, logits, **options))
    for offset in range(12):  # more than the compiler would compile for one by one
        expected = ops.sample(logits, **options, seed=2**64 - 1, offset=offset)
        assert torch.equal(draw(seed=2**64 - 1, offset=offset), expected)
    assert torch.equal(P.sample(logits, **options, seed=2**64 - 1, offset=offset), expected)
    assert not torch.equal(draw(), draw())


def test_sampling_under_a_mode_draws_the_seed_of_an_eager_call(device):
    logits = leaf(64, 50, device=device)
    torch.manual_seed(1)
    with FlopCounterMode(display=False):
        found = P.sample(logits)
    torch.manual_seed(1)
    assert torch.equal(found, P.sample(logits))
