"""An accelerated model works with the tools that train, wrap, copy and save models."""

import copy
import io
import pickle
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny_models import accelerated, assert_same_gradients, assert_same_step, batch, error, step, tiny_model
from torch import distributed
from torch.distributed.fsdp import fully_shard

from polyops.transformers import accelerate, explain

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def trainer_for(model, folder, device, **options):
    rows = [{key: one[0] for key, one in batch(rows=1, seed=seed).items()} for seed in range(16)]
    for number, row in enumerate(rows):
        row["labels"][: number % 9] = -100  # so that a mean of means differs from the mean
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.1,
        optim="sgd",
        logging_steps=1,
        save_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        use_cpu=device == "cpu",
        disable_tqdm=True,
        report_to=[],
        **options,
    )

    def metrics(prediction):
        return {"mean_logit": float(abs(prediction.predictions).mean())}

    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4], compute_metrics=metrics)


def history(trainer, **options):
    trainer.train(**options)
    keys = ("loss", "grad_norm", "eval_loss", "eval_mean_logit")
    return torch.tensor([entry[key] for entry in trainer.state.log_history for key in keys if key in entry])


@on_each_device
@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_accumulates_evaluates_saves_and_resumes(bf16, device, tmp_path):
    stock = tiny_model("qwen3")
    ours, resumed, bound = accelerated(stock), accelerated(stock), 3e-2 if bf16 else 1e-4
    expected = history(trainer_for(stock, tmp_path / "stock", device, bf16=bf16))
    found = history(trainer_for(ours, tmp_path / "ours", device, bf16=bf16))
    assert len(expected) == 12
    assert (found / expected - 1).abs().max() < bound
    assert "nothing" in explain(ours).partition("Left alone")[2]

    later = trainer_for(resumed, tmp_path / "resumed", device, bf16=bf16)
    assert error(history(later, resume_from_checkpoint=str(tmp_path / "ours/checkpoint-2")), found) < 1e-5
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours/checkpoint-4")
    assert type(loaded) is type(stock)
    assert loaded.config.architectures == ["Qwen3ForCausalLM"]
    assert all(torch.equal(one, ours.state_dict()[name].cpu()) for name, one in loaded.state_dict().items())


@on_each_device
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing(is_reentrant, device):
    stock = tiny_model("phi", attention_dropout=0.2, resid_pdrop=0.2, use_cache=False).to(device)
    ours = accelerated(stock)
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert assert_same_step(ours, stock).logits is None


@on_each_device
@pytest.mark.parametrize("is_adapted_first", [False, True])
@pytest.mark.parametrize("targets", [["q_proj", "gate_proj", "up_proj"], ["down_proj", "lm_head"]], ids=["mlp", "head"])
def test_lora(targets, is_adapted_first, device):
    def adapted(model):
        torch.manual_seed(1)
        options = {"init_lora_weights": False, "task_type": "CAUSAL_LM", "modules_to_save": ["input_layernorm"]}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, **options)).to(device)

    ours = accelerate(adapted(tiny_model("llama"))) if is_adapted_first else adapted(accelerate(tiny_model("llama")))
    output = assert_same_step(ours, adapted(tiny_model("llama")))
    assert (output.logits is None) == ("lm_head" not in targets)
    assert ("not a plain linear layer" in explain(ours)) == ("lm_head" in targets)


def through_torch_save(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("fused_head", [True, False])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save])
def test_a_copy_is_accelerated_and_apart(copied, fused_head):
    stock = tiny_model("qwen3")
    original = accelerated(stock, fused_head=fused_head)
    twin = copied(original)
    with torch.no_grad():
        for parameter in original.parameters():
            parameter.zero_()
    assert explain(twin) == explain(original)
    assert (assert_same_step(twin, stock).logits is None) == fused_head


def test_a_stored_pickle_opens():
    stored = pickle.loads((Path(__file__).parents[1] / "stored/accelerated.pickle").read_bytes())
    assert "layer norm" in explain(stored).partition("Left alone")[0]
    assert stored.weight.tolist() == [1.0, 2.0, 3.0]


@on_each_device
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_on_top(backend, device):
    stock = tiny_model("qwen3", num_hidden_layers=1, use_cache=False).to(device)
    ours = accelerated(stock)
    ours.compile(backend=backend, fullgraph=True)
    assert assert_same_step(ours, stock).logits is None


@on_each_device
def test_transforms_get_the_models_own_code(device):
    stock = tiny_model("llama", attn_implementation="eager").to(device)
    ours, inputs = accelerated(stock), batch(device)

    def loss(parameters):
        return torch.func.functional_call(ours, parameters, kwargs=inputs).loss

    assert_same_gradients(torch.func.grad(loss)(dict(ours.named_parameters())), step(stock, **inputs)[1])


def train_on_one_of_two_ranks(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    stock = tiny_model("qwen3", tie_word_embeddings=True)
    first, second = (step(copy.deepcopy(stock), **batch(seed=seed))[1] for seed in range(2))
    expected = {name: (first[name] + second[name]) / 2 for name in first}

    def sharded(model):
        mesh = distributed.init_device_mesh("cpu", (2,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    parallel = torch.nn.parallel.DistributedDataParallel(accelerated(stock))
    for model in (parallel, sharded(accelerated(stock)), accelerate(sharded(copy.deepcopy(stock)))):
        for _ in range(2):
            output, gradients = step(model, **batch(seed=rank))
        assert output.logits is None
        assert "nothing" in explain(model).partition("Left alone")[2]
        whole = {name.removeprefix("module."): one for name, one in gradients.items()}
        assert_same_gradients(whole if model is parallel else {k: v.full_tensor() for k, v in whole.items()}, expected)
    distributed.destroy_process_group()


def test_ddp_and_fsdp2_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(train_on_one_of_two_ranks, (tmp_path / "store",), nprocs=2)


@pytest.mark.slow
def test_trls_sft_trainer_keeps_the_layers(tmp_path):
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(131)}, "w3"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    rows = datasets.Dataset.from_dict({"input_ids": batch(rows=8)["input_ids"].tolist()})
    stock, curves = tiny_model("qwen3"), []
    for model in (ours := accelerated(stock), stock):
        options = {"max_steps": 3, "logging_steps": 1, "use_cpu": True, "bf16": False, "report_to": []}
        curves.append(history(trl.SFTTrainer(model, trl.SFTConfig(tmp_path, **options), None, rows, None, tokenizer)))
    assert len(curves[0]) == 6
    assert error(*curves) < 1e-4
    assert all(part in explain(ours).partition("Left alone")[0] for part in ("RMS norm", "SiLU gate", "rotary"))
