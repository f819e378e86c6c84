"""Runs the examples as a user would. Each checks its own results, and says so in its last line."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def run(name, *arguments):
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}  # the polyops that is under test
    done = subprocess.run([sys.executable, EXAMPLES / name, *arguments], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "FallbackWarning" not in done.stderr
    return done.stdout


@on_each_device
def test_gaussian_mixture(device):
    assert "agrees with scipy.special" in run("gaussian_mixture.py", "--device", device)


@on_each_device
def test_train_classifier(device):
    output = run("train_classifier.py", "--device", device)
    assert "dropped the same units" in output
    assert ("cupy: loss" in output) == (device == "cuda")


@pytest.mark.slow
def test_next_token_with_distilgpt2():
    pytest.importorskip("transformers")
    output = run("next_token.py")
    assert "50257" in output
    assert "agrees with PyTorch" in output


@pytest.mark.slow
def test_finetune_with_smollm2():
    assert "the losses agree" in run("finetune.py", "--steps", "4")


@pytest.fixture
def model_folder(tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(101)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w100").save_pretrained(tmp_path)
    sizes = {"vocab_size": 101, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.slow
@on_each_device
def test_finetune_with_a_local_folder(device, model_folder):
    assert "the losses agree" in run("finetune.py", "--model", model_folder, "--device", device, "--steps", "4")


@pytest.mark.slow
@on_each_device
def test_next_token_with_a_local_folder(device, model_folder):
    output = run("next_token.py", "--model", model_folder, "--device", device, "--prompt", "w3 w1 w4")
    assert f"logits (1, 3, 101) on {device}" in output
    assert "agrees with PyTorch" in output
