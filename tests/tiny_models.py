"""Small random Hugging Face models, and a comparison of an accelerated one with the stock one."""

import copy

import torch
import transformers

import polyops.transformers

VOCABULARY = 131
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_model(name, kind=transformers.AutoModelForCausalLM, **options):
    """Its weights are moved off their initial values, which would hide a wrong weight or bias."""
    usual = transformers.AutoConfig.for_model(name)
    stored = usual.to_dict()
    sizes = {key: size for key, size in SIZES.items() if usual.attribute_map.get(key, key) in stored}
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(name, **sizes | options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model.train()


def accelerated(model, **options):
    return polyops.transformers.accelerate(copy.deepcopy(model), **options)


def batch(device="cpu", rows=3, length=11, seed=0):
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    labels = ids.clone()
    labels[0, :4] = -100
    return {"input_ids": ids.to(device), "labels": labels.to(device)}


def step(model, **inputs):
    """The output, and each parameter's gradient."""
    torch.manual_seed(0)
    model.zero_grad()
    output = model(**inputs)
    output["loss"].backward()
    return output, {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


def error(found, expected):
    found, expected = found.detach().double(), expected.detach().double()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_same_gradients(found, expected, bound=2e-4):
    assert found.keys() == expected.keys()
    assert expected
    # A gradient that is 0 in theory, as of a key's bias, holds only rounding.
    floor = 1e-2 * max(float(one.norm()) for one in expected.values())
    for name, gradient in expected.items():
        assert (found[name].double() - gradient).norm() <= bound * max(float(gradient.norm()), floor), name


def assert_same_step(ours, stock, **inputs):
    """Returns the accelerated model's output."""
    inputs = inputs or batch(next(stock.parameters()).device)
    (output, gradients), (expected, expected_gradients) = step(ours, **inputs), step(stock, **inputs)
    assert output["loss"].dtype == expected["loss"].dtype
    assert error(output["loss"], expected["loss"]) < 1e-5
    assert_same_gradients(gradients, expected_gradients)
    return output
