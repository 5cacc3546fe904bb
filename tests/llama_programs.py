"""Runs llama.cpp's programs and its converter, which `.ci/slow llama_cpp` puts on the PATH."""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

# Converts each folder in one process, without the tokenizers, which the converter would not know.
CONVERT_ALL = """
import json, runpy, sys
from pathlib import Path
script, *folders = sys.argv[1:]
sys.path.insert(0, str(Path(script).resolve().parent))
converter = runpy.run_path(script)
for folder in folders:
    name = json.loads(Path(folder, "config.json").read_text())["architectures"][0]
    kind = converter["get_model_class"](name)
    kind = getattr(kind, "Ministral3Model", kind)  # to which its wrapper hands the work
    kind.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
    sys.argv = [script, folder, "--outtype", "f32", "--outfile", f"{folder}.gguf"]
    sys.argv += ["--fuse-gate-up-exps", "--fuse-qkv"] * folder.endswith("fused")
    converter["main"]()
"""


def program(name):
    return shutil.which(name) or pytest.skip(f"needs llama.cpp's {name} on the PATH")


def llama(name, *arguments):
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def convert_all(folders):
    """Each to float32, in a file beside it."""
    command = [sys.executable, "-c", CONVERT_ALL, program("convert_hf_to_gguf.py")]
    done = subprocess.run([*command, *folders], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]


def add_drafting_layer(folder, model):
    tensors = load_file(folder / "model.safetensors")
    last, width = "model.layers.1.", model.config.hidden_size
    tensors |= {
        key.replace(last, "mtp.layers.0."): each.clone()
        for key, each in tensors.items()
        if key.startswith(last)
    }
    tensors["mtp.fc.weight"] = torch.ones(width, 2 * width)
    save_file(tensors, folder / "model.safetensors")
