"""Accelerated models of many architectures compute what the stock ones do."""

import pytest
import torch
import transformers
from tiny_models import accelerated, assert_same_gradients, assert_same_step, batch, error, step, tiny_model

from polyops.transformers import _norms, explain

RMS, LAYER, ROTARY, SILU, TANH_GELU = "RMS norm", "layer norm", "rotary embedding", "SiLU gate", "tanh GELU gate"
SEQ2SEQ, MASKED = {"kind": transformers.AutoModelForSeq2SeqLM}, {"kind": transformers.AutoModelForMaskedLM}
# Each one's options, and what must be replaced besides its head.
ARCHITECTURES = {
    "llama": ({"tie_word_embeddings": True}, [RMS, ROTARY, SILU]),
    "qwen3": ({}, [RMS, ROTARY, SILU]),
    "mistral": ({"hidden_act": "gelu"}, [RMS, ROTARY, "GELU gate"]),
    "gemma2": ({"final_logit_softcapping": 2.0}, [RMS, ROTARY, TANH_GELU]),
    "gemma3_text": ({}, [RMS, ROTARY, TANH_GELU]),
    "granite": ({"logits_scaling": 3.0}, [RMS, ROTARY, SILU]),
    "cohere": ({"logit_scale": 0.3}, [LAYER, SILU]),
    "olmo": ({}, [LAYER, ROTARY, SILU]),
    "olmo2": ({}, [RMS, ROTARY, SILU]),
    "phi": ({}, [LAYER, ROTARY]),
    "phi3": ({}, [RMS, ROTARY, SILU]),
    "lfm2": ({}, [RMS, ROTARY, SILU]),
    "gpt2": ({}, [LAYER, "tanh GELU, in one kernel"]),
    "gpt_neox": ({}, [LAYER, ROTARY]),
    "mixtral": ({"output_router_logits": True}, [RMS, ROTARY, SILU]),
    "t5": (SEQ2SEQ | {"d_ff": 48, "decoder_start_token_id": 0}, [RMS]),
    "bert": (MASKED, [LAYER]),
}
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def kernels_at_any_size(monkeypatch):
    monkeypatch.setattr(_norms, "_FEWEST_ELEMENTS_ON_CPU", 0)
    monkeypatch.setattr(_norms, "_FEWEST_ELEMENTS_ON_GPU", 0)


def nodes_of(loss):
    found, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in found:
            found.add(node)
            waiting += [before for before, _ in node.next_functions]
    return {type(node).__name__ for node in found}


@on_each_device
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loss_gradients_and_logits(name, device):
    options, parts = ARCHITECTURES[name]
    stock = tiny_model(name, **options).to(device)
    ours = accelerated(stock)
    output = assert_same_step(ours, stock)
    assert output.logits is None

    replaced = explain(ours).partition("Left alone")[0]
    assert all(f": {part}\n" in replaced for part in [*parts, "cross-entropy with its head"])
    inputs = batch(device)
    nodes = nodes_of(ours(**inputs).loss)
    assert {"PolyopsBackward", "PolyopsLinearLossBackward"} <= nodes
    assert not nodes & {"RsqrtBackward0", "NativeLayerNormBackward0", "SiluBackward0", "LogSoftmaxBackward0"}
    assert ROTARY not in parts or "NegBackward0" not in nodes

    with torch.no_grad():
        found, expected = ours.eval()(**inputs), stock.eval()(**inputs)
    assert error(found.logits, expected.logits) < 1e-5
    assert error(found.loss, expected.loss) < 1e-5


@on_each_device
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
@pytest.mark.parametrize("name", ["qwen3", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_16_bits_are_as_close_to_float64_as_stock(name, precision, device):
    stock = tiny_model(name).to(device, torch.bfloat16)
    exact, gradients = step(stock.double(), **(inputs := batch(device, rows=64)))
    stock.zero_grad()
    stock.to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    errors, dtypes = [], []
    for model in (accelerated(stock), stock):
        seen = []
        for module in model.model.layers[0].modules():
            module.register_forward_hook(lambda _, inputs, output, seen=seen: seen.append(getattr(output, "dtype", 0)))
        model.model.layers[0].mlp.act_fn._forward_hooks.clear()
        with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
            loss = model(**inputs).loss
        loss.backward()
        assert error(loss, exact.loss) < 1e-2
        errors.append(sum(error(one.grad, gradients[key]) for key, one in model.named_parameters()))
        dtypes.append([*seen, loss.dtype])
    assert errors[0] < 1.3 * errors[1]
    assert dtypes[0] == dtypes[1]


@on_each_device
def test_results_lie_in_memory_as_the_stock_ones_do(device):
    stock = tiny_model("gemma3_text").to(device)
    x = torch.randn(3, 5, 2, 16, device=device).transpose(1, 2)
    norms = [stock.model.layers[0].self_attn.q_norm, torch.nn.LayerNorm(16, device=device)]
    for norm in norms:
        found, expected = accelerated(norm)(x), norm(x)
        assert found.stride() == expected.stride()
        assert error(found, expected) < 1e-6


@on_each_device
def test_keeping_the_logits(device):
    stock = tiny_model("gemma2", final_logit_softcapping=2.0).to(device)
    ours = accelerated(stock, fused_head=False)
    output = assert_same_step(ours, stock)
    assert type(output.logits) is torch.Tensor
    assert error(output.logits, stock(**batch(device)).logits) < 1e-5
    assert "LogSoftmaxBackward0" not in nodes_of(ours(**batch(device)).loss)
    assert "fused_head=False" in explain(ours)


def test_the_loss_follows_the_models_keywords():
    stock = tiny_model("llama")
    ours, inputs = accelerated(stock), batch()
    for extra in (
        {"num_items_in_batch": torch.tensor(70)},
        {"shift_labels": inputs["labels"].flip(1)},
        {"ignore_index": 7, "labels": inputs["input_ids"].clamp(min=7)},
        {"logits_to_keep": 4, "labels": inputs["labels"][:, -4:]},
    ):
        assert assert_same_step(ours, stock, **inputs | extra).logits is None

    loss, logits, *_ = ours(inputs["input_ids"], None, None, None, None, inputs["labels"], return_dict=False)
    assert logits is None
    ours.zero_grad()
    loss.backward()
    assert_same_gradients({name: one.grad for name, one in ours.named_parameters()}, step(stock, **inputs)[1])
    assert error(ours(inputs["input_ids"]).logits, stock(inputs["input_ids"]).logits) < 1e-5
