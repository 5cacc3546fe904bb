"""One PEFT script, with bitsandbytes' NF4 and with anybit.

Usage: python benchmarks/qlora.py TRAIN.txt HELD_OUT.txt [--model NAME] [--steps N]

Each contestant has its own process, for its own peak memory. They take turns step by step, so all
meet the same noise. Only the quantization config differs.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
import warnings
from pathlib import Path


class Run:
    def __init__(self, name, arguments):
        import torch
        from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
        from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

        config = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16 if "bfloat16" in name else torch.float32,
        )
        if name == "anybit":
            import anybit

            config = anybit.QuantConfig.from_bitsandbytes(config)
        model = AutoModelForCausalLM.from_pretrained(
            arguments.model, quantization_config=config, device_map="cpu"
        )
        # With AVX-512 BF16, evaluating makes bitsandbytes repack for good, for a kernel that has no
        # gradient. Its later steps would skip work and learn little.
        warnings.filterwarnings("error", ".*autograd kernel was not registered")
        for module in model.modules():
            module.support_avx512bf16_for_cpu = False
        torch.manual_seed(0)
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        self.model = get_peft_model(prepare_model_for_kbit_training(model), lora)
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, 2e-4)
        self.calls = 0
        model.model.layers[0].mlp.register_forward_pre_hook(self._count_call)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)

        def batches(path, count):
            text = path.read_text("utf-8")[: 8 * count * arguments.length * arguments.batch]
            ids = tokenizer.encode(text, verbose=False)[
                : count * arguments.length * arguments.batch
            ]
            return torch.tensor(ids).view(count, arguments.batch, arguments.length)

        seen = batches(arguments.train, arguments.steps).flatten(0, 1)
        order = torch.randperm(len(seen), generator=torch.Generator().manual_seed(0))
        self.seen = seen[order].split(arguments.batch)
        self.held_out = batches(arguments.held_out, arguments.held_out_batches)

    def _count_call(self, *_):
        self.calls += 1

    def step(self, number):
        start, self.calls = time.perf_counter(), 0
        self.model.train()(self.seen[number], labels=self.seen[number]).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.calls != 2:
            raise RuntimeError("Gradient checkpointing is off: a block did not run twice.")
        return time.perf_counter() - start

    def loss(self):
        import torch

        with torch.no_grad():
            model = self.model.eval()
            return statistics.mean(model(ids, labels=ids).loss.item() for ids in self.held_out)

    def peak_bytes(self):
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def work(name, arguments, pipe):
    run = Run(name, arguments)
    while request := pipe.recv():
        pipe.send(getattr(run, request[0])(*request[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("train", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in (("steps", 50), ("batch", 2), ("length", 256), ("held-out-batches", 12)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--compute-dtypes",
        nargs="+",
        choices=("float32", "bfloat16"),
        default=["float32"],
        help="of bitsandbytes; add bfloat16 on a CPU that has it; emulated, it is far slower",
    )
    arguments = parser.parse_args()
    contestants = [*(f"bitsandbytes, {each}" for each in arguments.compute_dtypes), "anybit"]

    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in contestants:
        pipes[name], theirs = context.Pipe()
        context.Process(target=work, args=(name, arguments, theirs), daemon=True).start()
        theirs.close()

    def ask(*request):
        return [pipes[name].send(request) or pipes[name].recv() for name in contestants]

    before = ask("loss")
    seconds = [ask("step", number) for number in range(arguments.steps)][1:]
    after, peaks = ask("loss"), ask("peak_bytes")
    print(
        "| | seconds a step | peak memory, MB | held-out loss before | after "
        "|\n|---|---|---|---|---|"
    )
    for at, name in enumerate(contestants):
        step = statistics.median(each[at] for each in seconds)
        print(
            f"| {name} | {step:.2f} | {peaks[at] / 1e6:,.0f} | {before[at]:.4f} | {after[at]:.4f} |"
        )
    for at, name in enumerate(contestants[:-1]):
        low, ratio, high = statistics.quantiles([each[at] / each[-1] for each in seconds], n=4)
        print(f"\nanybit is {ratio:.2f} times as fast as {name} (quartiles {low:.2f}, {high:.2f}).")
    for pipe in pipes.values():
        pipe.send(None)


if __name__ == "__main__":
    main()
