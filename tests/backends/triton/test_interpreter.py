import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("file", ["test_kernels.py", "test_program.py"])
def test_the_gpu_tests_pass_in_the_interpreter(file):
    """In another process, since Triton reads the variable as it is imported."""
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-m", "gpu", Path(__file__).with_name(file)],
        capture_output=True,
        text=True,
        env=os.environ | {"TRITON_INTERPRET": "1"},
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert re.search(r"\d+ passed", done.stdout) and "needs a GPU;" not in done.stdout
