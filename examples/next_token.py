"""Takes a language model's logits through polyops' softmax, and checks the probabilities against PyTorch's.

    python examples/next_token.py [--device cuda] [--model NAME_OR_FOLDER] [--prompt TEXT]

It needs polyops' `examples` extra. The default model is downloaded on first use.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from polyops import ops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a model's name, or a local folder")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--prompt", default="The quick brown fox jumps over the")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(arguments.prompt, return_tensors="pt").input_ids
    if not ids.numel():
        parser.error("--prompt holds no tokens")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(arguments.device)
    with torch.no_grad():
        logits = model(ids.to(arguments.device)).logits

    probabilities = ops.softmax(logits, axis=-1)

    print(f"logits {tuple(logits.shape)} on {logits.device}; after {arguments.prompt!r} comes")
    for probability, token in zip(*probabilities[0, -1].topk(5), strict=True):
        print(f"  {probability:6.2%}  {tokenizer.decode([int(token)])!r}")

    exact = torch.softmax(logits.double(), dim=-1)
    for name, found in (("polyops", probabilities), ("PyTorch", torch.softmax(logits, dim=-1))):
        error = ((found - exact).abs() / exact.clamp(min=1e-30)).max()
        print(f"{name} in float32: largest relative error {error:.1e}")
    torch.testing.assert_close(probabilities.double(), exact, rtol=1e-5, atol=1e-30)
    print("Every probability agrees with PyTorch's float64 softmax to 1e-5.")


if __name__ == "__main__":
    main()
