"""Other libraries' quantized weights, dequantized into a float model so that one scorer serves all.

Each function overwrites the model's matrices, and returns the bytes that the library would store.
"""

import copy
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anybit.backends.cpu.threads import thread_count
from anybit.checkpoint.staging import staged_file
from anybit.store.resolve import resolve

GGUF_TYPES = ("IQ2_M", "Q2_K", "IQ3_XXS", "Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_M")
AUTO_ROUND = {"autoround3": 3, "autoround4": 4}  # bits
MLX_KINDS = {f"mlx{bits}": bits for bits in (2, 3, 4, 5, 6, 8)}
_IMPORTANCE_WINDOWS = 16


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout


def gguf_file(
    peer: Path,
    model: str,
    kind: str,
    importance_text: Path | None = None,
    options: Sequence[str] = (),
) -> Path:
    """Made in llama.cpp's folder, unless it is there. `options` are for its converter."""
    stem = f"{peer / Path(model).name}"
    half, matrix = Path(f"{stem}-F16.gguf"), Path(f"{stem}-imatrix.gguf")
    path = Path(f"{stem}-imatrix-{kind}.gguf" if importance_text else f"{stem}-{kind}.gguf")
    if not half.exists() and not path.exists():
        script = peer / "llama.cpp/convert_hf_to_gguf.py"
        source = resolve(model).fetch()
        with staged_file(half) as partial:
            run(sys.executable, script, source, "--outtype", "f16", "--outfile", partial, *options)
    if importance_text and not matrix.exists():
        sizes = "-c", 512, "--chunks", _IMPORTANCE_WINDOWS, "--no-ppl", "-t", thread_count()
        with staged_file(matrix) as partial:
            files = "-m", half, "-f", importance_text, "-o", partial
            run(peer / "build/bin/llama-imatrix", *files, *sizes)
    if not path.exists():
        weighting = ("--imatrix", matrix) if importance_text else ()
        with staged_file(path) as partial:  # or an interrupted file would pass for the peer's
            run(peer / "build/bin/llama-quantize", *weighting, half, partial, kind)
    return path


def apply_gguf(model: Any, path: Path) -> int:
    """For the Llama architecture, and SmolLM3's."""
    import gguf

    config = model.config
    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
    for name, weight in model.named_parameters():
        tensor = stored.pop(names.get_name(name, try_suffixes=(".weight",)))
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).view(weight.shape)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows; Transformers, rows half a head apart.
            values = values.view(-1, head_dim // 2, 2, values.shape[1]).transpose(1, 2)
        weight.data = values.reshape(weight.shape)
    if stored:
        sys.exit(f"{path} has tensors that the model lacks: {', '.join(stored)}")
    return path.stat().st_size


def mlx_folder(model: Path, path: Path, bits: int) -> Path:
    """Made with mlx-lm's defaults, unless it is there."""
    if not path.exists():
        paths = "--hf-path", model, "--mlx-path", path
        run(sys.executable, "-m", "mlx_lm", "convert", *paths, "-q", "--q-bits", bits)
    return path


def mlx_bytes(folder: Path) -> int:
    """Of the weights and the config."""
    return sum(
        each.stat().st_size for each in (*folder.glob("*.safetensors"), folder / "config.json")
    )


def apply_mlx(model: Any, folder: Path) -> int:
    """As mlx-lm decodes it. For dense models whose layers it names as Transformers does."""
    import mlx.core as mx
    import numpy as np
    from mlx.utils import tree_flatten
    from mlx_lm.utils import dequantize_model, load_model

    loaded, _ = load_model(folder)
    loaded.set_dtype(mx.float32)
    stored = dict(tree_flatten(dequantize_model(loaded).parameters()))
    del loaded
    for name, weight in model.named_parameters():
        weight.data = torch.from_numpy(np.array(stored.pop(name))).view(weight.shape)
    if stored:
        sys.exit(f"{folder} has tensors that the model lacks: {', '.join(stored)}")
    return mlx_bytes(folder)


def apply_bitsandbytes_nf4(model: Any) -> int:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def convert(weight: Tensor) -> tuple[Tensor, int]:
        codes, state = quantize_4bit(weight, quant_type="nf4")
        return dequantize_4bit(codes, state), codes.nbytes + state.absmax.nbytes

    return _apply_to_blocks(model, convert)


def apply_hqq(model: Any) -> int:
    from hqq.core.quantize import Quantizer

    def convert(weight: Tensor) -> tuple[Tensor, int]:
        codes, meta = Quantizer.quantize(
            weight, nbits=4, group_size=64, axis=1, optimize=True, round_zero=True, device="cpu"
        )
        size = codes.nbytes + 2 * (meta["scale"].numel() + meta["zero"].numel())
        return Quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32}), size

    return _apply_to_blocks(model, convert)


def apply_auto_round(model: Any, tokenizer: Any, text: str, bits: int) -> int:
    """Its light recipe, of 50 steps a block, on fewer and shorter samples, as a CPU needs."""
    from auto_round import AutoRound

    group, samples, length = 64, 64, 512
    ids = torch.tensor(tokenizer.encode(text, verbose=False)[: samples * length])
    tuned, _ = AutoRound(
        copy.deepcopy(model).bfloat16(),
        tokenizer,
        scheme=f"W{bits}A16",
        group_size=group,
        dataset=list(ids.view(samples, 1, length)),
        nsamples=samples,
        seqlen=length,
        batch_size=2,
        iters=50,
        lr=5e-3,
        device_map="cpu",
        low_cpu_mem_usage=False,
        enable_torch_compile=False,
    ).quantize()
    rounded = {
        weight.data_ptr(): tuned.get_parameter(name).data.float()
        for name, weight in model.named_parameters()
    }
    # Its groups are symmetric, so each stores one scale in 16 bits.
    return _apply_to_blocks(
        model,
        lambda each: (rounded[each.data_ptr()], each.numel() * (bits * group + 16) // group // 8),
    )


def _apply_to_blocks(model: Any, convert: Any) -> int:
    """As Transformers applies these libraries: all else stays in 16 bits."""
    total = 0
    for name, weight in model.named_parameters():
        size = 2 * weight.numel()
        if weight.dim() == 2 and ".layers." in name:
            weight.data, size = convert(weight.data)
        total += size
    return total
