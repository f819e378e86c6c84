"""Code that is nearly what a kernel computes is left alone, and what changes after `accelerate` is followed."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from tiny_models import VOCABULARY, accelerated, assert_same_step, batch, error, tiny_model
from torch import nn
from torch.nn import functional
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama import modeling_llama

import polyops
from polyops.transformers import accelerate, explain


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def left_alone(model):
    return explain(model).partition("Left alone")[2]


NEAR_NORMS = {
    "clamped": lambda self, x: rms(x.clamp(-3000, 3000)) * self.weight,
    "capped": lambda self, x: (rms(x) * self.weight).clamp(max=500),
    "epsilon outside": lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6) * self.weight,
    "unbiased": lambda self, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt() * self.weight,
    "detached": lambda self, x: x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight,
    "in groups": lambda self, x: rms(x.unflatten(-1, (2, -1))).flatten(-2) * self.weight,
    "with dropout": lambda self, x: functional.dropout(rms(x) * self.weight, 0.1, self.training),
}


@pytest.mark.parametrize("forward", NEAR_NORMS.values(), ids=NEAR_NORMS)
def test_what_is_nearly_a_norm_is_left_alone(forward):
    module = type("OddNorm", (nn.Module,), {"forward": forward})().eval()
    module.weight = nn.Parameter(torch.ones(32))
    kind, state = type(module), torch.get_rng_state()
    assert type(accelerate(module)) is kind
    assert "OddNorm" in left_alone(module)
    assert torch.equal(state, torch.get_rng_state())


def test_a_norm_is_found_under_any_name_and_follows_its_epsilon():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.momentum, self.tiny = nn.Parameter(torch.randn(32)), 0.5, 1e-3

        def forward(self, x):
            return rms(x, self.tiny) * (1 + self.gain)

    stock, x = Scale(), torch.randn(4, 32)
    ours = accelerated(stock)
    ours.tiny = stock.tiny = 2.0
    assert "RMS norm" in explain(ours)
    assert type(ours(x).grad_fn).__name__ == "PolyopsBackward"
    assert error(ours(x), stock(x)) < 1e-6


class MLP(modeling_llama.LlamaMLP):
    limit = None


class ClampedMLP(MLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)).clamp(max=1) * self.up_proj(x))


class BranchingMLP(MLP):
    def forward(self, x):
        up = self.up_proj(x) if self.limit is None else self.up_proj(x).clamp(max=self.limit)
        return self.down_proj(self.act_fn(self.gate_proj(x)) * up)


class InPlaceMLP(MLP):
    def forward(self, x):
        gate = self.gate_proj(x)
        return self.down_proj(functional.silu(gate, inplace=True) * self.up_proj(x) + gate)


class BroadcastMLP(MLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).mean(-1, keepdim=True))


@pytest.mark.parametrize("kind", [ClampedMLP, BranchingMLP, InPlaceMLP, BroadcastMLP])
def test_what_is_nearly_a_gate_keeps_its_results(kind):
    stock = tiny_model("llama")
    stock.model.layers[0].mlp.__class__ = kind
    assert_same_step(accelerated(stock), stock)


def gate_module(forward):
    module = type("Block", (nn.Module,), {"forward": forward})()
    module.gate, module.up, module.activation, module.function = (
        nn.Linear(8, 8),
        nn.Linear(8, 8),
        nn.GELU(),
        functional.silu,
    )
    return module


@pytest.mark.parametrize(
    ("forward", "said"),
    [
        (lambda s, x: functional.silu(s.gate(x)) * s.up(x), "SiLU gate"),
        (lambda self, x, scale=2.0: self.up(x) * self.function(self.gate(x)) * scale, "SiLU gate"),
        (lambda self, x, *, mask=None: self.activation(self.gate(x)) * self.up(x), "keyword-only"),
        (lambda self, x: self.activation(self.gate(x)) * rms(self.up(x)), "calls rms"),
        (lambda self, x: self.activation(self.gate(x)) * self.up(x).add_(1), "in place"),
    ],
)
def test_a_gate_in_any_module_is_replaced_or_explained(forward, said):
    stock, x = gate_module(forward), torch.randn(4, 8)
    ours = accelerated(stock)
    assert said in explain(ours)
    assert error(ours(x), stock(x)) < 1e-6


def test_a_module_whose_settings_change_gets_its_own_code():
    norm = type("Norm", (nn.Module,), {"forward": lambda self, x: self.factor * rms(x)})()
    norm.factor = 1
    stock = nn.Sequential(norm, gate_module(lambda self, x: self.activation(self.gate(x)) * self.up(x)))
    ours, x = accelerated(stock), torch.randn(4, 8)
    assert "nothing" in left_alone(ours)
    for model in (ours, stock):
        model[0].factor, model[1].activation.approximate = 3, "tanh"
    assert torch.equal(ours(x), stock(x))


def test_hooks_and_changes_after_accelerate_are_followed():
    stock = tiny_model("llama")
    ours = accelerated(stock)
    for model in (ours, stock):
        first, second = model.model.layers
        first.mlp.act_fn.register_forward_hook(lambda module, inputs, output: 2 * output)
        first.mlp.up_proj.register_forward_hook(lambda module, inputs, output: output + 1)
        first.input_layernorm.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
        second.mlp.act_fn = nn.ReLU()
        model.lm_head.register_forward_hook(lambda module, inputs, output: output.abs())
    assert assert_same_step(ours, stock).logits is not None
    assert "hook" in left_alone(ours)


def test_a_rotary_function_that_is_replaced_later_is_followed(monkeypatch):
    stock = tiny_model("llama")
    ours = accelerated(stock)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q * cos[:, None], k))
    assert_same_step(ours, stock)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream


def plain_loss(logits, labels, **options):
    return functional.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1), **options)


def changed_in_place(logits, labels):
    doubled, flat = 2 * logits, logits.view(-1, VOCABULARY)
    logits[..., 0] = -50
    return plain_loss(flat, labels) + plain_loss(doubled, labels)


# Each loss of the logits, and whether it can do without them.
LOSSES = {
    "shifted": (lambda x, y: plain_loss(x[..., :-1, :].contiguous(), y[:, 1:].contiguous()), True),
    "scaled around a cap": (lambda x, y: plain_loss(3 * (x * 0.7).tanh() / 0.5, y, label_smoothing=0.1), True),
    "weighted": (lambda x, y: plain_loss(x, y, weight=torch.linspace(1, 2, VOCABULARY), reduction="none").sum(), True),
    "negated": (lambda x, y: plain_loss(-1.0 * x, y), False),
    "capped twice": (lambda x, y: plain_loss(x.tanh().tanh(), y), False),
    "clamped": (lambda x, y: plain_loss(x.clamp(max=1), y), False),
    "fewer classes": (lambda x, y: plain_loss(x[..., :100].contiguous(), y.clamp(max=99)), False),
    "narrowed": (lambda x, y: plain_loss(x.to(torch.bfloat16).float() * 0 + x, y), False),
    "with a z-loss": (lambda x, y: plain_loss(x, y) + x.logsumexp(-1).square().mean(), False),
    "classes second": (lambda x, y: functional.cross_entropy(x.transpose(1, 2), y), False),
    "changed in place": (changed_in_place, False),
    "an autograd function": (lambda x, y: plain_loss(Doubling.apply(x / 3), y), False),
    "polyops' own": (lambda x, y: polyops.torch.cross_entropy(x.flatten(0, 1), y.flatten()), None),
}


@pytest.mark.parametrize(("loss", "is_fused"), LOSSES.values(), ids=LOSSES)
def test_a_model_gets_its_own_loss(loss, is_fused):
    class Model(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            logits = self.lm_head(self.model(input_ids).last_hidden_state)
            return CausalLMOutputWithPast(loss=loss(logits, labels), logits=logits)

    stock = tiny_model("llama")
    stock.__class__, stock.lm_head = Model, nn.Linear(32, VOCABULARY)
    ours = accelerated(stock)
    for _ in range(2):
        logits = assert_same_step(ours, stock).logits
        if is_fused is not None:
            assert (logits is None) == is_fused
    if is_fused is False:
        assert type(logits) is torch.Tensor
        assert "needs the logits" in left_alone(ours)


def test_a_loss_function_of_the_users_sees_the_logits():
    stock = tiny_model("llama")
    ours = accelerated(stock)
    ours.loss_function = stock.loss_function = lambda logits, **_: logits.square().mean()
    assert type(assert_same_step(ours, stock).logits) is torch.Tensor
    assert "loss function" in left_alone(ours)


def test_nothing_else_changes():
    stock = tiny_model("qwen3")
    before = {name: dict(vars(type(module))) for name, module in stock.named_modules()}
    ours = copy.deepcopy(stock)
    parameters, text = dict(ours.named_parameters()), repr(ours)
    assert "has not been called" in left_alone(ours)
    classes = [type(module) for module in accelerate(ours).modules()]
    assert [type(module) for module in accelerate(ours).modules()] == classes
    assert all(one is parameters[name] for name, one in ours.named_parameters())
    assert (repr(ours), list(ours.state_dict())) == (text, list(stock.state_dict()))
    assert {name: dict(vars(type(module))) for name, module in stock.named_modules()} == before
    assert stock(**batch()).logits is not None


def test_a_dropped_model_is_freed_without_a_collection():
    ours = accelerated(tiny_model("qwen3"))
    ours(**batch()).loss.backward()  # tracing and compiling leave garbage of their own
    gc.collect()
    gc.disable()
    try:
        ours(**batch()).loss.backward()
        watched = [weakref.ref(one) for one in ours.parameters()]
        del ours
        assert not any(one() is not None for one in watched)
    finally:
        gc.enable()


def test_a_model_without_weights_yet():
    stock = tiny_model("llama")
    with torch.device("meta"):
        ours = accelerate(type(stock)(stock.config))
    assert ours(**batch("meta")).logits.is_meta
    ours.to_empty(device="cpu").load_state_dict(stock.state_dict())
    ours.model.rotary_emb = stock.model.rotary_emb
    assert assert_same_step(ours, stock).logits is None


def test_bad_arguments():
    with pytest.raises(polyops.ArgumentTypeError, match=r"must be a torch\.nn\.Module, not a str"):
        accelerate("Qwen/Qwen3-0.6B")
    with pytest.raises(polyops.ArgumentTypeError, match="fused_head"):
        accelerate(nn.Linear(2, 2), fused_head="no")
