"""KL divergence from the fp32 original, for our formats and for bitsandbytes' NF4.

Usage: python benchmarks/accuracy.py wikitext-2/test.txt [--model NAME] [--formats F ...]
"""

import argparse
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from anybit import QuantConfig
from anybit.checkpoint.locate import model_folder
from anybit.cli.reports import table
from anybit.hf.models import load_model
from anybit.hf.tokenizer import load_tokenizer
from anybit.measure.accuracy import logits_of, score, set_activations, split_windows
from anybit.measure.text import read_text


def bitsandbytes_nf4(model: torch.nn.Module) -> float:
    """As Transformers applies it: the head and embeddings stay in 16 bits. Returns the bytes."""
    size = 0.0
    for name, weight in model.named_parameters():
        if weight.dim() == 2 and ".layers." in name:
            codes, state = quantize_4bit(weight.data, quant_type="nf4")
            weight.data = dequantize_4bit(codes, state)
            size += codes.nbytes + state.absmax.nbytes
        elif weight.dim() == 2:
            size += 2 * weight.numel()
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument(
        "--formats", nargs="+", default=["any4"], help="such as any3 or any4+offsets"
    )
    arguments = parser.parse_args()

    folder = model_folder(arguments.model)
    original = load_model(folder)
    ids = load_tokenizer(str(folder), original.config).encode(
        read_text(arguments.text), verbose=False
    )
    windows = split_windows(ids, 512, arguments.windows)
    weights = sum(each.numel() for each in original.parameters() if each.dim() == 2)
    rows = [["method", "activations", "bits", "KL", "top-1", "perplexity", "original's"]]

    def add_row(name: str, activations: str, model: torch.nn.Module, size: float) -> None:
        s = score(windows, logits_of(model), logits_of(original))
        row = [name, activations, f"{8 * size / weights:.2f}", f"{s.kl_divergence:.4f}"]
        rows.append(
            [
                *row,
                f"{s.top1_agreement:.1%}",
                f"{s.perplexity:.2f}",
                f"{s.reference_perplexity:.2f}",
            ]
        )

    for name in arguments.formats:
        config = QuantConfig(name.removesuffix("+offsets"), offsets=name.endswith("+offsets"))
        model = load_model(folder, quantize=config)
        size = sum(each.nbytes for each in model.parameters() if each.dim() == 2)
        for activations in ("float", "int8"):
            set_activations(model, activations)
            add_row(name, activations, model, size)
    peer = load_model(folder)
    add_row("bitsandbytes NF4", "float", peer, bitsandbytes_nf4(peer))
    print(table(rows))


if __name__ == "__main__":
    main()
