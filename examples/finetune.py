"""Fine-tunes a small language model with Trainer, stock and accelerated, compares the losses, and generates text.

    pip install ".[examples]"
    python examples/finetune.py --steps 20

The model, about 270 MB, comes from the Hugging Face Hub on the first run.
"""

import argparse
import sys
import tempfile

import torch
import transformers

import polyops.transformers

TOLERANCE = 1e-3
SENTENCES = [
    "The lighthouse keeper counted forty ships before the fog came in.",
    "On Mondays the ferry leaves at dawn and carries only bread and letters.",
    "Nobody on the island locks a door, but everybody locks the boathouse.",
    "The tide table hangs in the kitchen, beside a clock that runs ten minutes slow.",
    "In winter the gulls move inland.",
    "A storm took the north pier, and the village rebuilt it from the wreck of a barge.",
    "The school has nine pupils, one teacher and a telescope.",
    "When the lamp fails, the keeper rings a bell until morning.",
]


def fine_tune(model, tokenizer, steps, device):
    """The loss at each step."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
            use_cpu=device == "cpu",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = transformers.Trainer(model, arguments, collator, [tokenizer(text) for text in SENTENCES])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    stock_losses = fine_tune(load(), tokenizer, options.steps, options.device)
    model = polyops.transformers.accelerate(load())
    print(polyops.transformers.explain(model))
    losses = fine_tune(model, tokenizer, options.steps, options.device)

    print("\nstep    stock  polyops")
    for step, (expected, found) in enumerate(zip(stock_losses, losses, strict=True)):
        print(f"{step:4}  {expected:7.4f}  {found:7.4f}")

    prompt = tokenizer("The lighthouse keeper", return_tensors="pt").to(model.device)
    tokens = model.eval().generate(**prompt, max_new_tokens=20, do_sample=True, temperature=0.7, top_p=0.9)
    print(f"\n{tokenizer.decode(tokens[0])}\n")

    gap = (torch.tensor(losses) / torch.tensor(stock_losses) - 1).abs().max().item()
    if not gap <= TOLERANCE:
        sys.exit(f"the losses differ by {gap:.1e}")
    print(f"the losses agree, within {gap:.1e}")


if __name__ == "__main__":
    main()
