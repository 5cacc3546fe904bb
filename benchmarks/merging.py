"""How much of an adapter's gain in held-out loss each way of merging keeps, and at what size.

Usage: python benchmarks/merging.py TRAIN.txt HELD_OUT.txt WORK [--model NAME] [--steps N ...]

One LoRA adapter is trained on the quantized model, and saved in WORK after each number of steps, so
the early ones are light tunings. A later run reuses them. Every merged model is saved and loaded
again. Its share is its gain over that of the unmerged adapter, on the same base and the same text,
which neither the training nor the merge has seen. Activations are exact.
"""

import argparse
import shutil
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import anybit
from anybit.apps.open_model import open_folder
from anybit.checkpoint.config import quantization_entry
from anybit.checkpoint.summary import summarize
from anybit.finetune.merging.job import Job, merge
from anybit.nn.layers import set_activations

LENGTH = 256


def windows(tokenizer, path, characters):
    ids = torch.tensor(tokenizer.encode(path.read_text("utf-8")[:characters], verbose=False))
    return ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def train(base, name, texts, adapters):
    """`adapters` has a folder for each number of steps."""
    torch.manual_seed(0)
    settings = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(load(base), settings).train()
    model.peft_config["default"].base_model_name_or_path = name
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-4)
    for step, ids in enumerate(texts[torch.randperm(len(texts))][: max(adapters), None], 1):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in adapters:
            model.save_pretrained(adapters[step], save_embedding_layers=False)


def by_rounding(base, adapter, output):
    """Writes each merged weight to the old grid, or to the model's own dtype."""
    model = AutoModelForCausalLM.from_pretrained(base)
    tuned = PeftModel.from_pretrained(model, adapter)
    for layer in tuned.modules():
        if hasattr(layer, "lora_A"):
            layer.base_layer.weight.data.add_(layer.get_delta_weight("default"))
    tuned.unload().save_pretrained(output)


def by_peft(base, adapter, output):
    model = AutoModelForCausalLM.from_pretrained(base)
    PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("train", "held_out", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, nargs="+", default=[3, 10, 40])
    parser.add_argument("--windows", type=int, default=8, help="of 256 held-out tokens")
    arguments = parser.parse_args()
    name, output = arguments.model, arguments.work / "merged"
    named, quantized = open_folder(name), open_folder(name, anybit.QuantConfig())
    tokenizer = AutoTokenizer.from_pretrained(quantized)
    adapters = {steps: arguments.work / f"adapter-{steps}" for steps in arguments.steps}
    if not all(each.exists() for each in adapters.values()):
        train(quantized, name, windows(tokenizer, arguments.train, 400_000), adapters)
    texts = windows(tokenizer, arguments.held_out, 400_000)
    texts = texts[:: len(texts) // arguments.windows][: arguments.windows]
    torch.set_grad_enabled(False)

    def loss(model):
        set_activations(model.eval(), "float")
        return sum(model(ids, labels=ids).loss.item() for ids in texts.split(2)) / len(
            texts.split(2)
        )

    def by_command(as_float):
        return lambda _, adapter, folder: merge(Job(adapter, folder, as_float=as_float), name)

    ways = {
        quantized: {
            "`anybit merge`": by_command(False),
            "`merge_and_unload`": by_peft,
            "rounded to the old grid": by_rounding,
        }
    }
    if not quantization_entry(named):
        ways[named] = {
            "`anybit merge --float`": by_command(True),
            "rounded to nearest": by_rounding,
        }
    print(f"| | {' | '.join(f'{each} steps' for each in adapters)} | MB |")
    print("|---" * (len(adapters) + 2) + "|")
    for base, merges in ways.items():
        start = loss(load(base))
        gains = [start - loss(PeftModel.from_pretrained(load(base), a)) for a in adapters.values()]
        cells = " | ".join(f"{each:.4f}" for each in gains)
        kind = "quantized" if base == quantized else "float"
        print(f"| gain on the {kind} model | {cells} | {summarize(base).file_bytes / 1e6:.1f} |")
        for way, write in merges.items():
            shares, sizes = [], set()
            for adapter, gain in zip(adapters.values(), gains, strict=True):
                shutil.rmtree(output, ignore_errors=True)
                write(base, adapter, output)
                shares.append(f"{(start - loss(load(output))) / gain:.1%}")
                sizes.add(f"{summarize(output).file_bytes / 1e6:.1f}")
            print(f"| {way} | {' | '.join(shares)} | {', '.join(sorted(sizes))} |", flush=True)
    shutil.rmtree(output)


if __name__ == "__main__":
    main()
