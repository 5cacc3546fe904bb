"""GGUF files that llama.cpp itself wrote, against what llama.cpp computes from them.

`.ci/slow llama_cpp` puts its programs, and its convert_hf_to_gguf.py, on the PATH.
"""

import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import engine_logits

from anybit import Engine, EngineConfig, SamplingParams

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "LICENSE"
WINDOW, WINDOWS = 128, 4


def program(name):
    return shutil.which(name) or pytest.skip(f"needs llama.cpp's {name} on the PATH")


def llama(name, *arguments):
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done


@pytest.fixture(scope="module")
def floats(hub, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "f16.gguf"
    converter = [sys.executable, program("convert_hf_to_gguf.py")]
    subprocess.run([*converter, hub(NAME), "--outtype", "f16", "--outfile", path], check=True)
    return path


def token_ids(path):
    listed = llama("llama-tokenize", "-m", path, "-f", TEXT, "--ids", "--log-disable").stdout
    return json.loads(listed)


def perplexity(path, ids):
    """As llama-perplexity has it: over the second half of each window."""
    engine, losses = Engine.from_pretrained(path, EngineConfig(activations="float")), []
    for window in torch.tensor(ids[: WINDOW * WINDOWS]).view(WINDOWS, WINDOW):
        logits = engine_logits(engine, window.tolist(), [])[WINDOW // 2 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, window[WINDOW // 2 + 1 :]))
    return math.exp(sum(losses) / WINDOWS)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS", "Q3_K_M"])
def test_a_quantized_file_has_llama_cpps_perplexity(floats, kind, tmp_path):
    llama("llama-quantize", floats, path := tmp_path / "model.gguf", kind)
    done = llama("llama-perplexity", "-m", path, "-f", TEXT, "-c", WINDOW, "--chunks", WINDOWS)
    theirs = float(re.search(r"PPL = ([0-9.]+)", done.stdout + done.stderr)[1])
    # llama.cpp rounds activations to 8 bits.
    assert perplexity(path, token_ids(path)) == pytest.approx(theirs, rel=0.02)


def test_a_split_file_reads_text_and_chats_as_the_original_does(floats, hub, tmp_path):
    llama("llama-gguf-split", "--split-max-tensors", 150, floats, tmp_path / "part")
    imported = Engine.from_pretrained(tmp_path / "part-00001-of-00002.gguf")
    assert imported.tokenizer.encode(TEXT.read_text("utf-8"))[:1000] == token_ids(floats)[:1000]
    chat, params = [{"role": "user", "content": "What is 12 + 30?"}], SamplingParams(temperature=0)
    (ours,) = imported.generate(chat, params)
    assert ours.finish_reason == "stop"
    assert ours.text == Engine.from_pretrained(hub(NAME)).generate(chat, params)[0].text
