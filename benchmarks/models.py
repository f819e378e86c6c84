"""Whole steps of Hugging Face models with random weights: `python -m benchmarks.models --device cuda`.

With an empty POLYOPS_CACHE_DIR, the first step's time includes compiling polyops' kernels.
"""

import argparse
import contextlib
import importlib.util
import json
import random
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers

import polyops.transformers


def sizes(layers, hidden, intermediate, heads, shared_heads, head, vocabulary):
    names = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
    )
    values = layers, hidden, intermediate, heads, shared_heads, head, vocabulary
    return dict(zip(names.split(), values, strict=True), tie_word_embeddings=True)


# Each one's architecture, its configuration, and the rows and length of a full batch.
MODELS = {
    "cuda": {
        "Qwen3-0.6B": ("qwen3", sizes(28, 1024, 3072, 16, 8, 128, 151936), (8, 2048)),
        "Llama-3.2-1B": ("llama", sizes(16, 2048, 8192, 32, 8, 64, 128256), (8, 2048)),
        "Gemma-3-1B": ("gemma3_text", sizes(26, 1152, 6912, 4, 1, 256, 262144) | {"sliding_window": 512}, (4, 2048)),
    },
    "cpu": {
        "SmolLM2-135M": ("llama", sizes(30, 576, 1536, 9, 3, 64, 49152), (2, 256)),
        "DistilGPT2": ("gpt2", {"n_layer": 6}, (2, 256)),
    },
}
RAGGED_LENGTHS = {"cuda": range(301, 701), "cpu": range(20, 101)}
NEW_TOKENS = 16


def compiled(model):
    """Each layer and the loss, which compiles far sooner than the whole model and runs as fast."""
    for module in model.modules():
        if isinstance(module, transformers.GradientCheckpointingLayer):
            module.compile()
    model.loss_function = torch.compile(model.loss_function)


def liger(model):
    importlib.import_module("liger_kernel.transformers.monkey_patch")._apply_liger_kernel_to_instance(model)


PREPARATIONS = {
    "stock": lambda model: None,
    "polyops": polyops.transformers.accelerate,
    "torch.compile": compiled,
    "Liger": liger,
}


class Contender:
    def __init__(self, prepare, config, device):
        torch.manual_seed(0)
        with torch.device(device):
            dtype = torch.bfloat16 if device == "cuda" else torch.float32
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        # Liger patches the model's Python module, which the other contenders share.
        self.shared = vars(sys.modules[type(self.model).__module__])
        self.own = dict(self.shared)
        with self.patched():
            prepare(self.model)

    @contextlib.contextmanager
    def patched(self):
        before = dict(self.shared)
        self.shared.update(self.own)
        yield
        self.own = dict(self.shared)
        self.shared.update(before)

    def milliseconds(self, job, ids):
        with self.patched():
            start = time.perf_counter()
            job(self.model, ids)
            if ids.is_cuda:
                torch.cuda.synchronize()
            elapsed = time.perf_counter() - start
        self.model.zero_grad()
        return 1e3 * elapsed

    def peak_gigabytes(self, ids):
        """Of a training step, with the weights and their gradients."""
        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated() - sum(one.nbytes for one in self.model.parameters())
        self.milliseconds(train, ids)
        return (torch.cuda.max_memory_allocated() - others) / 1e9


def train(model, ids):
    if not model.training:
        model.train()
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()


def generate(model, ids):
    if model.training:
        model.eval()
    settings = {"do_sample": True, "top_k": 0, "top_p": 0.9, "eos_token_id": None, "pad_token_id": 0}
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, **settings)


def in_turn(contenders, job, batches):
    rounds = [{name: one.milliseconds(job, ids) for name, one in contenders.items()} for ids in batches]
    return {name: [times[name] for times in rounds] for name in contenders}


def full_batches(contenders, draw, shape):
    figures, ids = {}, draw(*shape)
    for name, contender in contenders.items():
        first, _, *later = (contender.milliseconds(train, ids) for _ in range(5))
        figures[name] = {"ms": statistics.median(later), "first step, s": first / 1e3}
        if ids.is_cuda:
            figures[name]["peak GB"] = contender.peak_gigabytes(ids)
            torch.cuda.empty_cache()  # the stock model needs nearly all the memory
    return figures


def ragged_batches(contenders, draw, lengths):
    times = in_turn(contenders, train, [draw(2, length) for length in random.Random(0).sample(lengths, 14)])
    return {name: {"ms": statistics.median(own), "slowest, ms": max(own)} for name, own in times.items()}


def tokens(contenders, draw):
    # A growing cache would make torch.compile compile each layer apart.
    times = in_turn(
        {name: one for name, one in contenders.items() if name != "torch.compile"}, generate, [draw(1, 8)] * 4
    )
    return {name: {"ms": statistics.median(own[1:]) / NEW_TOKENS} for name, own in times.items()}


def compare(name, options):
    device = options.device
    architecture, settings, shape = MODELS[device][name]
    config = transformers.AutoConfig.for_model(architecture, **settings)
    contenders = {one: Contender(PREPARATIONS[one], config, device) for one in options.contenders}

    def draw(*shape):
        return torch.randint(config.vocab_size, shape, device=device)

    jobs = {
        "full": lambda: full_batches(contenders, draw, shape),
        "ragged": lambda: ragged_batches(contenders, draw, RAGGED_LENGTHS[device]),
        "token": lambda: tokens(contenders, draw),
    }
    results = {}
    for job in options.jobs:
        results[job] = jobs[job]()
        for contender, figures in results[job].items():
            shown = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
            print(f"{name:14}{job:8}{contender:15}{shown}", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=tuple(MODELS), default="cpu")
    parser.add_argument("--models", nargs="+", choices=[name for own in MODELS.values() for name in own])
    parser.add_argument("--contenders", nargs="+", choices=tuple(PREPARATIONS))
    parser.add_argument("--jobs", nargs="+", choices=("full", "ragged", "token"), default=("full", "ragged", "token"))
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    if not options.contenders:
        peers = ["torch.compile", *["Liger"] * bool(importlib.util.find_spec("liger_kernel"))]
        options.contenders = ["stock", "polyops", *(peers if options.device == "cuda" else [])]
    torch.backends.cuda.enable_cudnn_sdp(False)  # it takes about 100 ms to plan each new length
    results = {}
    for name in options.models or MODELS[options.device]:
        results[name] = compare(name, options)
        torch.compiler.reset()
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
