"""Each rank's memory when a model is split on this machine's CPU, beside one process's. Linux only.

Usage: python benchmarks/parallel.py [--model NAME] [--ranks N]
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from anybit import Engine, EngineConfig, QuantConfig, SamplingParams
from anybit.apps.open_model import open_folder


def megabytes(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6


def run_rank(folder: str, config: str) -> None:
    before = megabytes("VmRSS")
    engine = Engine.from_pretrained(folder, EngineConfig.from_json(config))
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    (done,) = engine.generate(chat, SamplingParams(max_tokens=16, temperature=0, logprobs=5))
    sizes = engine.model.weight_bytes / 1e6, megabytes("VmRSS") - before, megabytes("VmHWM")
    report = json.dumps([int(os.environ.get("RANK", 0)), sizes, done.logprobs])
    os.write(1, f"{report}\n".encode())  # in one piece, since the ranks share the pipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        return run_rank(arguments.model, arguments.as_rank)

    folder = open_folder(arguments.model, QuantConfig())
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    torchrun.append(f"--nproc-per-node={arguments.ranks}")
    print("| split | rank | weights, MB | resident, past the imports | peak in all | logprobs |")
    print("|---|---|---|---|---|---|")
    expected = None
    for split in (None, "tensor_parallel", "pipeline_parallel"):
        config = json.dumps({"device": "cpu"} | ({split: arguments.ranks} if split else {}))
        script = [__file__, "--model", str(folder), "--as-rank", config]
        output = subprocess.check_output(
            [sys.executable, *(torchrun if split else ()), *script],
            env={"GLOO_SOCKET_IFNAME": "lo"} | os.environ,
        )
        for rank, sizes, logprobs in sorted(map(json.loads, output.splitlines())):
            expected = expected or logprobs
            cells = [split or "none", rank, *(f"{each:,.0f}" for each in sizes)]
            cells.append("" if not split else "identical" if logprobs == expected else "differ")
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
