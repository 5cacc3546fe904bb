"""Times layers beside `torch.matmul`, and a model beside Transformers: `python benchmarks/gpu.py`.

Each contestant's calls are captured in one graph, so that Python's time is left out, and go through
enough copies of the weight that none stays in the L2 cache. They take turns in every round.
"""

import argparse
import copy
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial

import torch

import anybit
from anybit import ops
from anybit.backends.dispatch import backend_for
from anybit.cli.reports import table
from anybit.formats import FORMATS, viterbi
from anybit.measure.engine import decode_rate, prefill_rate, random_prompt

CONTEXT, NEW_TOKENS, PROMPT = 128, 64, 512
# Layers, width, inner width, heads, KV heads, vocabulary, and whether the head is tied.
MODELS = {
    "8B": (32, 4096, 14336, 32, 8, 128256, False),  # Llama 3
    "1.7B": (24, 2048, 8192, 32, 32, 49152, True),  # SmolLM2
}


def captured(step, device):
    from anybit.backends.triton.capture import recorder_for

    step()
    recorder = recorder_for(device)
    return recorder.record(step) if recorder else step


def race(accelerator, weight, quantized, tokens, transposed, arguments):
    """Seconds for each call: ours, then torch's."""
    x = torch.randn(tokens, weight.shape[not transposed], dtype=weight.dtype, device=weight.device)

    def ours(q):
        if transposed:
            return ops.linear_transposed(x, q._packed, q._spec_json, True)
        return anybit.linear(x, q)

    def theirs(matrix):
        return x.to(matrix.dtype) @ (matrix if transposed else matrix.T)

    def step_of(function, tensor):
        count = min(256, -(-arguments.rotation_bytes // tensor.nbytes))
        copies = [tensor.clone() for _ in range(count)]

        def step():
            for each in copies:
                y = function(each)
            return y

        return captured(step, x.device), copies  # a graph does not keep its inputs alive

    def seconds(step, copies):
        step()  # keeps the GPU busy while the timed calls are queued
        return accelerator.time(lambda: [step() for _ in rounds]) / (len(rounds) * len(copies))

    expected, rounds = theirs(quantized.dequantize(torch.float32)), range(arguments.rounds)
    if not (ours(quantized) - expected).norm() < 2 * torch.finfo(x.dtype).eps * expected.norm():
        sys.exit("The kernel's result is wrong, so it was not timed. Run `pytest -m gpu`.")
    steps = step_of(ours, quantized), step_of(theirs, weight)
    times = [[seconds(*each) for each in steps] for _ in rounds]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def time_layers(accelerator, arguments):
    (rows, cols), dtype = arguments.shape, arguments.dtype
    weight = torch.randn(rows, cols, device=accelerator.device) / cols**0.5
    weight = weight.to(getattr(torch, dtype))
    lines = [["format", "tokens", "microseconds", "GB/s", "TFLOP/s", f"{dtype}'s", "speed"]]
    cases = [(each, False) for each in arguments.tokens]
    cases += [(each, True) for each in arguments.transposed]
    for format in arguments.formats:
        quantized = anybit.quantize_tensor(weight, format)
        for tokens, transposed in cases:
            ours, theirs = race(accelerator, weight, quantized, tokens, transposed, arguments)
            rates = quantized.nbytes / ours / 1e9, 2e-12 * tokens * rows * cols / ours
            figures = [f"{each:,.1f}" for each in (ours * 1e6, *rates, theirs * 1e6)]
            label = f"{tokens}{' transposed' * transposed}"
            lines.append([format, label, *figures, f"{theirs / ours:.2f}x"])
    print(table(lines))


def time_search(accelerator, rows, cols):
    """Viterbi's search of one window, which is most of the time that fitting a trellis takes."""
    from anybit.backends.triton.viterbi import search_path

    with accelerator.device:
        aims, levels = torch.randn(rows, cols) * 42, torch.tensor(FORMATS["trellis4"].entries)
        before = torch.zeros(rows, viterbi.MEMORY, dtype=torch.uint8)
        feedback = viterbi.Feedback(torch.randn(cols, cols).tril(-1) / 20, torch.ones(cols))
    lines = [["search", "M weights/s", "plain torch's", "speed"]]
    for label, within in (("plain", None), ("with feedback", feedback)):
        given = aims, levels.float(), before, within
        runs = [partial(each, *given) for each in (search_path, viterbi.search_path)]
        if (runs[0]() == runs[1]()).all(1).float().mean() < 0.9:  # two paths can all but tie
            sys.exit("The search's paths are wrong, so it was not timed. Run `pytest -m gpu`.")
        ours, theirs = (aims.numel() / accelerator.time(each) / 1e6 for each in runs)
        lines.append([label, f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:,.2f}x"])
    print(table(lines))


def random_models(name, format, device):
    """In bf16, and quantized. Their layers are copies of one, so that only one is fitted."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    layers, width, inner, heads, kv_heads, vocabulary, tied = MODELS[name]
    config = LlamaConfig(
        num_hidden_layers=1, hidden_size=width, intermediate_size=inner, num_attention_heads=heads,
        num_key_value_heads=kv_heads, vocab_size=vocabulary, tie_word_embeddings=tied,
    )  # fmt: skip
    with device:
        plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with warnings.catch_warnings(action="ignore"):  # that there is no tokenizer to calibrate with
        quantized = anybit.quantize(copy.deepcopy(plain), anybit.QuantConfig(format))
    for model in (plain, quantized):
        for index in range(1, layers):
            layer = copy.deepcopy(model.model.layers[0], {id(model.config): model.config})
            layer.self_attn.layer_idx = index
            model.model.layers.append(layer)
        model.config.num_hidden_layers = layers
    return plain, quantized


def transformers_rates(model, streams):
    """Prefill, `generate`'s decoding, and a captured step alone, with no sampling or Python."""
    from transformers import StaticCache

    def seconds(function):
        function()
        torch.accelerator.synchronize()
        start = time.perf_counter()
        function()
        torch.accelerator.synchronize()
        return time.perf_counter() - start

    def generate(ids, tokens):
        settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        return seconds(partial(model.generate, ids, do_sample=False, **settings))

    ids = torch.randint(3, model.config.vocab_size, (streams, PROMPT), device=model.device)
    context = ids[:, :CONTEXT]
    decoding = generate(context, NEW_TOKENS // 2 + 1) - generate(context, 1)
    cache = StaticCache(model.config, max_cache_len=CONTEXT + 2 * NEW_TOKENS + 16)
    model(context, past_key_values=cache)
    step = captured(lambda: model(ids[:, :1], past_key_values=cache).logits, model.device)
    replaying = seconds(lambda: [step() for _ in range(NEW_TOKENS)])
    rates = NEW_TOKENS // 2 / decoding, NEW_TOKENS / replaying
    return PROMPT / generate(ids[:1], 1), *(streams * each for each in rates)


def time_model(accelerator, arguments):
    plain, quantized = random_models(arguments.model, arguments.model_format, accelerator.device)
    with tempfile.TemporaryDirectory() as folder:
        quantized.save_pretrained(folder)
        config = anybit.EngineConfig(max_seq_len=2 * PROMPT, max_batch_size=max(arguments.streams))
        engine = anybit.Engine.from_pretrained(folder, config)

    def median(rate, *settings):
        rate(engine, *settings)  # compiles, tunes and captures
        return statistics.median(rate(engine, *settings) for _ in range(arguments.rounds))

    lines = [
        ["tokens/s", f"engine, {arguments.model_format}", "Transformers, bf16", "its captured step"]
    ]
    for streams in arguments.streams:
        contexts = [random_prompt(engine, CONTEXT) for _ in range(streams)]
        ours = median(decode_rate, NEW_TOKENS, contexts)
        prefill, *theirs = transformers_rates(plain, streams)
        lines.append([f"decode, {streams} at once", *(f"{each:,.0f}" for each in (ours, *theirs))])
    ours = median(prefill_rate, PROMPT)
    print(table([*lines, [f"prefill of {PROMPT}", f"{ours:,.0f}", f"{prefill:,.0f}", ""]]))
    return engine


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    formats = ["any4", "any3", "any2", "int4", "int6", "int8", "nf4"]
    formats += ["trellis4", "trellis3", "trellis2", "trellis6"]
    parser.add_argument("--formats", nargs="*", default=formats)
    parser.add_argument(
        "--shape", nargs=2, type=int, default=[8192, 8192], metavar=("ROWS", "COLS")
    )
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--tokens", nargs="*", type=int, default=[1, 8, 32, 512])
    parser.add_argument(
        "--transposed", nargs="*", type=int, default=[], help="tokens, for the input's gradient"
    )
    parser.add_argument("--model", choices=MODELS, help="also time a random Llama of this size")
    parser.add_argument("--model-format", default="any4")
    parser.add_argument(
        "--search", nargs=2, type=int, metavar=("ROWS", "COLS"), help="also time Viterbi's search"
    )
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--rotation-bytes", type=int, default=2**30)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    accelerator = anybit.get_accelerator()
    if set(backend_for(accelerator.device).names.values()) != {"triton"}:
        sys.exit(f"This needs a GPU with Triton. {accelerator.reason} Run `anybit doctor`.")
    print(f"{accelerator.reason} torch {torch.__version__}")
    accelerator.manual_seed(0)
    if arguments.formats:
        time_layers(accelerator, arguments)
    if arguments.search:
        time_search(accelerator, *arguments.search)
    if arguments.model:
        time_model(accelerator, arguments)


if __name__ == "__main__":
    main()
