"""What unmerged adapters cost the engine, in the CPU time of one thread.

Usage: python benchmarks/adapters.py [--model NAME] [--rank R]
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file

from anybit import Engine, EngineConfig, QuantConfig, SamplingParams
from anybit.apps.open_model import open_folder
from anybit.checkpoint.tensors import TensorFiles, weight_files
from anybit.formats.state import read_spec
from anybit.measure.engine import random_prompt
from anybit.store.writers import finish_writes

# Requests, tokens in and tokens out.
LOADS = {"prefill": (1, 256, 1), "decode": (1, 1, 32), "decode, 8 requests": (8, 1, 16)}


def write_adapter(model: Path, rank: int, folder: Path, new_tokens: int = 0) -> Path:
    """A random one, on every linear layer but the head. New tokens bring both tables."""
    files, tensors = TensorFiles(weight_files(model)), {}
    for key in files.quantized_keys(None):
        if ".layers." in key:
            rows, cols = read_spec(key, files).shape
            for name, shape in (("lora_A", (rank, cols)), ("lora_B", (rows, rank))):
                tensors[key.replace(".weight", f".{name}.weight")] = torch.randn(shape) / 100
    if new_tokens:
        rows, cols = read_spec("model.embed_tokens.weight", files).shape
        for key in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[key] = (torch.randn(rows + new_tokens, cols) / 10).bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "base_model_name_or_path": str(model)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def seconds(engine: Engine, names: list[str | None], count: int, given: int, made: int) -> float:
    prompts = [random_prompt(engine, given) for _ in range(count)]
    params = [
        SamplingParams(max_tokens=made, ignore_eos=True, adapter=names[index % len(names)])
        for index in range(count)
    ]
    start = time.process_time()
    engine.generate(prompts, params)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    folder = open_folder(arguments.model, QuantConfig())
    plain = Engine.from_pretrained(folder, EngineConfig(device="cpu"))
    with tempfile.TemporaryDirectory() as root:
        lora = write_adapter(folder, arguments.rank, Path(root, "lora"))
        grown = write_adapter(folder, arguments.rank, Path(root, "grown"), new_tokens=8)
        adapters = dict.fromkeys("abcdefgh", lora) | {"grown": grown}
        adapted = Engine.from_pretrained(folder, EngineConfig(device="cpu", adapters=adapters))
    finish_writes()
    cases = {
        "loaded, unused": [None],
        "one for all": ["a"],
        "one each": list("abcdefgh"),
        "one with new tokens for all": ["grown"],
        "that one for half, and none": ["grown", None],
    }
    ratios = defaultdict(list)
    for _ in range(arguments.rounds):
        for load, sizes in LOADS.items():
            base = seconds(plain, [None], *sizes)
            for case, names in cases.items():
                ratios[case, load].append(base / seconds(adapted, names, *sizes))
    print(f"| rate, over that with no adapters | {' | '.join(LOADS)} |\n|---|---|---|---|")
    for case in cases:
        cells = (f"{statistics.median(ratios[case, load]):.2f}" for load in LOADS)
        print(f"| {case} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
