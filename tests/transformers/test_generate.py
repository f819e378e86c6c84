"""`generate` draws from the distribution that the stock model's does."""

import pytest
import scipy.stats
import torch
import transformers
from tiny_models import VOCABULARY, accelerated, batch, tiny_model

import polyops

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Favouring(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores + 3 * (torch.arange(VOCABULARY, device=scores.device) % 5 == 0)


def generated(model, ids, seed=0, **settings):
    torch.manual_seed(seed)
    settings = {"max_new_tokens": 6, "do_sample": True, "eos_token_id": None} | settings
    return model.eval().generate(ids, attention_mask=torch.ones_like(ids), **settings)


@on_each_device
@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 0},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.2},
        {"top_k": 1000, "top_p": 0.6, "logits_processor": [Favouring()], "repetition_penalty": 1.5},
        {"temperature": 1.5, "top_p": 0.9, "typical_p": 0.5},
        {"top_k": 0, "logits_processor": [transformers.TopPLogitsWarper(0.01, min_tokens_to_keep=3)]},
    ],
    ids=["plain", "every filter", "a user's processor", "a later warper", "a warper with options"],
)
def test_tokens_follow_the_stock_scores(settings, device, monkeypatch):
    stock, ids = tiny_model("llama", num_hidden_layers=1).to(device), batch(device, rows=1, length=2)["input_ids"]
    ours, settings = accelerated(stock), settings | {"max_new_tokens": 1}
    scores = generated(stock, ids, **settings, output_scores=True, return_dict_in_generate=True).scores[0][0]
    expected = 4000 * scores.double().softmax(-1).cpu()
    monkeypatch.delattr(torch, "multinomial")
    counts = generated(ours, ids.expand(4000, -1), **settings)[:, -1].cpu().bincount(minlength=VOCABULARY)
    assert counts[expected == 0].sum() == 0
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-4


@on_each_device
def test_a_seed_repeats_the_text_and_each_token_is_drawn_anew(device):
    ours, ids = accelerated(tiny_model("llama")).to(device), batch(device)["input_ids"]
    first, again, other = (generated(ours, ids, seed, temperature=1e4, top_k=0) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert len(first[0, -6:].unique()) > 3


@on_each_device
@pytest.mark.parametrize(
    "settings",
    [{"do_sample": False}, {"num_beams": 2}, {"output_scores": True, "top_p": 0.5}, {"top_k": 1}, {"top_p": 0.0}],
    ids=str,
)
def test_what_leaves_no_draw_to_polyops_gives_the_stock_text(settings, device):
    stock, ids = tiny_model("qwen3").to(device), batch(device)["input_ids"]
    found, expected = (
        generated(one, ids, return_dict_in_generate=True, **settings) for one in (accelerated(stock), stock)
    )
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.scores, expected.scores)


@on_each_device
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_row_that_cannot_be_sampled_raises(value, device):
    def spoiling(input_ids, scores):
        return scores.index_fill(0, torch.tensor([1], device=device), value)

    ours = accelerated(tiny_model("llama")).to(device)
    with pytest.raises(polyops.ArgumentError, match="row 1 cannot be sampled"):
        generated(ours, batch(device)["input_ids"], logits_processor=[spoiling])
