"""Times the engine on a random Llama, beside Transformers and the limit that memory sets.

The codes are random, so nothing is downloaded or fitted. Each line is printed as it is known.
Prompts and contexts are of one length, since each other size of step is compiled and tuned anew.
"""

import argparse
import math
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from gpu import captured, gpu_accelerator, layer_parser, time_layers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import anybit
from anybit.engine.model import bytes_per_token
from anybit.formats import FORMATS
from anybit.formats.spec import Spec
from anybit.formats.state import to_state
from anybit.measure.engine import decode_rate, prefill_rate, random_prompt
from anybit.measure.layers import read_bandwidth

# Layers, width, inner width, heads, KV heads and vocabulary.
MODELS = {
    "8B": (32, 4096, 14336, 32, 8, 128256),  # Llama 3
    "1.7B": (24, 2048, 8192, 32, 32, 49152),  # SmolLM2, with a head of its own
    "tiny": (1, 32, 64, 2, 1, 48),  # to try this script
}


def config_of(name):
    layers, width, inner, heads, kv_heads, vocabulary = MODELS[name]
    return LlamaConfig(
        num_hidden_layers=layers, hidden_size=width, intermediate_size=inner,
        num_attention_heads=heads, num_key_value_heads=kv_heads, vocab_size=vocabulary,
        max_position_embeddings=2**17, tie_word_embeddings=False,
        architectures=["LlamaForCausalLM"],
    )  # fmt: skip


def random_matrix(key, format, shape, device):
    """Its tensors on disk. Its products are about as large as its inputs."""
    kind, (rows, cols) = FORMATS[format], shape
    is_trellis = kind.table == "trellis"
    spec = Spec(format, None if is_trellis else 32, False, rows, cols)
    parts = spec.empty_parts(torch.device("cpu"))
    codes = torch.randint(256, parts["codes"].shape, dtype=torch.uint8, device=device)
    parts["codes"].copy_(codes)
    unit = 2 / (2**kind.bits if kind.table == "even" else 128) / math.sqrt(cols)
    if is_trellis:
        parts["row_scales"].fill_(1)
        parts["col_scales"].copy_(torch.randn(cols).sign() * unit)
    else:
        parts["scales"].random_(32, 128)
        parts["row_scales"].fill_(unit / 64)
    if kind.table == "learned":
        parts["table"].copy_(torch.linspace(-63, 63, 2**kind.bits).round())
    return to_state(key, spec, parts)


def write_model(folder, config, format, device):
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    state = {}
    for key, each in shapes.items():
        if each.dim() == 2:
            state |= random_matrix(key, format, each.shape, device)
        else:
            state[key] = torch.ones(each.shape)
    save_file(state, folder / "model.safetensors")
    config.save_pretrained(folder)


def cache_bytes(config, tokens):
    """Keys and values, in fp16."""
    return 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * tokens


def engine_rates(config, format, device, arguments):
    """Prefill and each decoding, and the bytes of the weights that a step reads."""
    most, length = max(arguments.streams), arguments.prompt + arguments.new_tokens + 32
    settings = anybit.EngineConfig(
        device=str(device),
        activations="int8",
        max_seq_len=length,
        max_batch_size=most,
        kv_cache_bytes=cache_bytes(config, most * length),
    )

    def median(rate, *given):
        rate(engine, *given)  # compiles, tunes and captures
        return statistics.median(rate(engine, *given) for _ in range(arguments.rounds))

    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), config, format, device)
        with anybit.Engine.from_pretrained(folder, settings) as engine:
            rates = [median(prefill_rate, arguments.prompt)]
            for streams in arguments.streams:
                contexts = [random_prompt(engine, arguments.prompt) for _ in range(streams)]
                rates.append(median(decode_rate, arguments.new_tokens, contexts))
            return rates, bytes_per_token(engine.model.graph)


def transformers_rates(model, streams, accelerator, arguments):
    """One prompt's prefill, `generate`'s decoding, and a captured step with no sampling."""
    length, new = arguments.prompt, arguments.new_tokens

    def seconds(function):
        function()
        return statistics.median(accelerator.time(function) for _ in range(arguments.rounds))

    def generate(ids, tokens):
        settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        return seconds(partial(model.generate, ids, do_sample=False, **settings))

    ids = torch.randint(3, model.config.vocab_size, (streams, length), device=model.device)
    decoding = (generate(ids, new // 2 + 1) - generate(ids, 1)) / (new // 2)
    replays = max(1, new // (arguments.rounds + 1))  # so that the context ends as the engine's does
    cache = StaticCache(model.config, max_cache_len=length + replays * (arguments.rounds + 1) + 4)
    model(ids, past_key_values=cache, logits_to_keep=1)
    step = captured(lambda: model(ids[:, :1], past_key_values=cache).logits, model.device)
    replaying = seconds(lambda: [step() for _ in range(replays)]) / replays
    return length / generate(ids[:1], 1), streams / decoding, streams / replaying


def show(label, *cells):
    cells = (each if isinstance(each, str) else f"{each:,.0f}" for each in cells)
    print(label.ljust(28), *(each.rjust(16) for each in cells), flush=True)


def time_models(accelerator, arguments):
    config, device, streams = config_of(arguments.model), accelerator.device, arguments.streams
    bandwidth = read_bandwidth(device, arguments.rounds)
    context = cache_bytes(config, arguments.prompt + arguments.new_tokens // 2)

    def show_limit(weights):
        """Each step must read the weights once, and every stream's cache."""
        limits = (count * bandwidth / (weights + count * context) for count in streams)
        show(f"  limit, for {weights / 1e9:.2f} GB", "", *limits)

    print(f"{arguments.model}, with memory read at {bandwidth / 1e9:,.0f} GB/s")
    show("tokens/s", f"prefill of {arguments.prompt}", *(f"decode, {n} at once" for n in streams))
    for format in arguments.formats:
        rates, weights = engine_rates(config, format, device, arguments)
        show(f"engine, {format}", *rates)
        show_limit(weights)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, arguments.dtype))
    found = [transformers_rates(model.eval(), each, accelerator, arguments) for each in streams]
    prefills, generating, replaying = zip(*found, strict=True)
    show(f"Transformers, {arguments.dtype}", max(prefills), *generating)
    show("  its captured step", "", *replaying)
    weights = sum(each.nbytes for each in model.parameters())
    show_limit(weights - model.get_input_embeddings().weight.nbytes)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    formats = [name for name, each in FORMATS.items() if each.table != "fixed"]
    parser.add_argument("--model", choices=MODELS, default="8B")
    parser.add_argument("--formats", nargs="*", choices=formats, default=["any4"])
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--prompt", type=int, default=512, help="a multiple of 16")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--layer-tokens", nargs="*", default=["512", "2048"], help="for the integer products"
    )
    arguments, start = parser.parse_args(), time.perf_counter()

    accelerator = gpu_accelerator()
    time_models(accelerator, arguments)
    if tokens := arguments.layer_tokens:
        side = str(2 * MODELS[arguments.model][1])
        options = "--formats", "trellis4", "--dtype", arguments.dtype, "--shape", side, side
        options += "--rounds", str(arguments.rounds), "--tokens", *tokens
        print(f"\nOne layer of {side} by {side}")
        time_layers(accelerator, layer_parser().parse_args(options))
    print(f"All in {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
