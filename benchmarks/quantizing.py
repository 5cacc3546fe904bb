"""The time and peak memory of `anybit quantize`, from start to exit. Linux and macOS.

Usage: python benchmarks/quantizing.py [MODEL ...] [--effort E] [--bits N]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from anybit.store.locate import model_folder

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--effort", default="fast")
    parser.add_argument("--bits")
    arguments = parser.parse_args()
    options = [
        "--effort",
        arguments.effort,
        *(["--bits", arguments.bits] if arguments.bits else []),
    ]
    for name in arguments.models:
        source = model_folder(name)  # the download is not timed
        with tempfile.TemporaryDirectory() as output:
            command = [sys.executable, "-m", "anybit", "quantize", str(source), "-o", output]
            start = time.perf_counter()
            with subprocess.Popen([*command, *options, "--json"], stdout=subprocess.PIPE) as child:
                assert child.stdout is not None
                size = json.load(child.stdout)["file_bytes"]
                usage = os.wait4(child.pid, 0)[2]
            seconds = time.perf_counter() - start
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            f"{name}: {seconds:.0f} s, {size / 1e6:.0f} MB on disk, peak memory {peak / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
