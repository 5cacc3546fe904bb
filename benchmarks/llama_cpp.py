"""any4 on the engine, beside llama.cpp built for this CPU, in alternating runs.

Usage: python benchmarks/llama_cpp.py DIR [--model NAME] [--rounds N] [--rows ROW ...]

DIR holds llama.cpp's source in DIR/llama.cpp, and in DIR/build/bin its llama-bench,
llama-batched-bench and llama-quantize, built with -DGGML_NATIVE=ON. The GGUF files are made there,
which needs `pip install gguf sentencepiece`. Run it with nothing else running.

For each row, every type runs once with flash attention on and off, and the fastest is the peer.

NAME is a model, or one of these shapes, whose weights are random: qwen3.5-0.8b, and moe-128, which
is two layers of Qwen3-30B-A3B with SmolLM2's vocabulary. `--prepare` only makes the files.
"""

import argparse
import json
import shutil
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from peers import gguf_file, run
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from anybit import Engine, EngineConfig, QuantConfig
from anybit.apps.open_model import open_folder
from anybit.backends.cpu.threads import limit_torch_threads, thread_count
from anybit.cli.reports import table
from anybit.measure.engine import decode_rate, prefill_rate, random_prompt
from anybit.store.resolve import resolve

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = ("Q4_0", "Q4_K_M", "IQ4_XS")
ROWS = ("prefill", "decode", "deep", "streams")
PROMPT, DEPTH, STREAMS, STREAM_PROMPT = 512, 2048, 16, 16
SHAPES = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text", "vocab_size": 248_320, "tie_word_embeddings": True,
        "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24,
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10], "mrope_interleaved": True,
        },
    },
    "moe-128": {
        "model_type": "qwen3_moe", "vocab_size": 49_152, "hidden_size": 2048,
        "num_hidden_layers": 2, "num_attention_heads": 32, "num_key_value_heads": 4,
        "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": True,
    },
}  # fmt: skip


def random_model(folder: Path, shape: dict[str, Any]) -> Path:
    """With SmolLM2's tokenizer. Large embeddings keep tokens apart, so that routers spread them."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(exist_ok=True)
    config = transformers.AutoConfig.for_model(**shape, bos_token_id=1, eos_token_id=2)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generator, state = torch.Generator().manual_seed(0), {}
    for key, like in revert_weight_conversion(model, dict(model.named_parameters())).items():
        mean, spread = float(like.dim() == 1), 1.0 if "embed" in key else 0.02
        state[key] = torch.empty(like.shape).normal_(mean, spread, generator=generator).bfloat16()
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(resolve(SMALL).fetch() / name, folder)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    return folder


def their_rate(peer: Path, row: str, file: Path, flash: str, tokens: int) -> float:
    shared = "-m", file, "-t", thread_count(), "-fa", flash
    if row == "streams":
        sizes = "-c", 4096, "-npp", STREAM_PROMPT, "-ntg", tokens // 2, "-npl", STREAMS
        output = run(
            peer / "build/bin/llama-batched-bench", *shared, *sizes, "--output-format", "jsonl"
        )
        return float(json.loads(output.strip().splitlines()[-1])["speed_tg"])
    sizes = {
        "prefill": ("-p", PROMPT, "-n", 0),
        "decode": ("-p", 0, "-n", tokens),
        "deep": ("-p", 0, "-n", tokens, "-d", DEPTH),
    }[row]
    output = run(peer / "build/bin/llama-bench", *shared, *sizes, "-r", 1, "-o", "json")
    return float(json.loads(output)[0]["avg_ts"])


def our_rate(engine: Engine, row: str, tokens: int, context: list[int]) -> float:
    if row == "prefill":
        return prefill_rate(engine, PROMPT)
    if row == "streams":
        return decode_rate(
            engine, tokens // 2, [random_prompt(engine, STREAM_PROMPT) for _ in range(STREAMS)]
        )
    return decode_rate(engine, tokens, [context if row == "deep" else []])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("peer", type=Path, metavar="DIR")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--tokens", type=int, default=128, help="to decode; half as many for each stream"
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--prepare", action="store_true")
    arguments = parser.parse_args()

    limit_torch_threads()
    peer, tokens, model = arguments.peer, arguments.tokens, arguments.model
    options = ["--no-mtp"] if model.startswith("qwen3.5") else []
    if model in SHAPES:
        model = str(random_model(peer / model, SHAPES[model]))
    files = {kind: gguf_file(peer, model, kind, options=options) for kind in arguments.types}
    folder = open_folder(model, QuantConfig(), (), print)
    if arguments.prepare:
        return
    engine = Engine.from_pretrained(folder, EngineConfig(route="native"))
    context = random_prompt(engine, DEPTH)
    prefill_rate(engine, PROMPT)  # warms up, as llama-bench does
    lines = [["row", "anybit", "llama.cpp", "ratio", "range", "peer"]]
    for row in arguments.rows:
        tried = {
            (kind, flash): their_rate(peer, row, files[kind], flash, tokens)
            for kind in files
            for flash in ("on", "off")
        }
        print(row, {key: round(rate, 1) for key, rate in tried.items()}, file=sys.stderr)
        kind, flash = max(tried, key=tried.__getitem__)
        pairs = [
            (
                their_rate(peer, row, files[kind], flash, tokens),
                our_rate(engine, row, tokens, context),
            )
            for _ in range(arguments.rounds)
        ]
        theirs, ours = (f"{statistics.median(rates):.1f}" for rates in zip(*pairs, strict=True))
        ratios = [own / other for other, own in pairs]
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        lines.append(
            [
                row,
                ours,
                theirs,
                f"{statistics.median(ratios):.2f}",
                spread,
                f"{kind}, flash {flash}",
            ]
        )
        print(*lines[-1], file=sys.stderr)
    print(f"{arguments.model}, tokens a second, threads: {thread_count()}\n{table(lines)}")


if __name__ == "__main__":
    main()
