"""Runs the GPU tests in other processes, since Triton reads TRITON_INTERPRET as it is imported."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

FILES = [
    "test_kernels.py",
    "test_training.py",
    "test_products.py",
    "test_program.py",
    "test_rowwise.py",
    "test_operations.py",
]


def interpret(file):
    options = "-q", "-x", "-n", "0", "-m", "gpu"
    return subprocess.run(
        [sys.executable, "-m", "pytest", *options, Path(__file__).with_name(file)],
        capture_output=True,
        text=True,
        env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
    )


@pytest.fixture(scope="module")
def runs():
    with ThreadPoolExecutor(2) as pool:
        yield {file: pool.submit(interpret, file) for file in FILES}


@pytest.mark.parametrize("file", FILES)
def test_the_gpu_tests_pass_in_the_interpreter(file, runs):
    done = runs[file].result()
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert re.search(r"\d+ passed", done.stdout) and "needs a GPU;" not in done.stdout
