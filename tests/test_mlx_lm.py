"""Folders that `--to mlx` wrote, in mlx-lm itself. `.ci/slow mlx_lm` installs it."""

import json

import numpy as np
import pytest
import torch
from folder_exports import FAMILIES, IDS, SEEING, exported, logits_with, save_family
from oracle import relative_error

from anybit.engine.text.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

TEXT = "Grüße, 世界!  Two spaces,\n\ta tab and  12345."
CHAT = [{"role": "user", "content": TEXT}]


@pytest.fixture
def mlx_lm():
    return pytest.importorskip("mlx_lm")


def mlx_logits(model):
    """In fp32, for a prompt and then a token at a time."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache

    model.set_dtype(mx.float32)
    cache, steps = make_prompt_cache(model), [IDS[:-3], *([each] for each in IDS[-3:])]
    return torch.cat([torch.tensor(np.array(model(mx.array([ids]), cache)[0])) for ids in steps])


@pytest.mark.parametrize("family", [*FAMILIES, *SEEING])
@pytest.mark.filterwarnings("ignore:Only the language model", "ignore:.*stay in float")
def test_mlx_lm_gives_our_logits_and_token_ids(family, mlx_lm, little_calibration, tmp_path):
    original = save_family(family, tmp_path / "model")
    result, meant = exported(tmp_path / "model", "mlx")
    assert len(result.formats) > 2
    model, tokenizer = mlx_lm.load(result.output)
    assert relative_error(mlx_logits(model), logits_with(original, meant)) < 1e-4

    ours = Tokenizer(tmp_path / "model")
    assert tokenizer.encode(TEXT) == ours.encode(TEXT)
    assert tokenizer.apply_chat_template(CHAT, add_generation_prompt=True) == ours.encode_chat(CHAT)
    assert tokenizer.eos_token_ids == {original.generation_config.eos_token_id}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_width_and_float_experts_load(dtype, mlx_lm, tmp_path):
    original = save_family("qwen2_moe", tmp_path / "model").to(dtype)
    original.save_pretrained(tmp_path / "model")
    original = type(original).from_pretrained(tmp_path / "model", dtype=torch.float32)
    overrides = {"q_proj": "int2", "k_proj": "int3", "experts.*.up_proj": "int5", "o_proj": "int8"}
    result, meant = exported(
        tmp_path / "model", "mlx", format="int4", overrides=overrides, skip=["0.mlp.experts"]
    )
    assert {each.format[:4] for each in result.formats} > {f"int{n}" for n in (2, 3, 4, 5, 6, 8)}
    model, _ = mlx_lm.load(result.output)
    assert str(model.model.embed_tokens.scales.dtype).endswith(str(dtype).removeprefix("torch"))
    assert relative_error(mlx_logits(model), logits_with(original, meant)) < 1e-4


def test_a_real_model_answers(mlx_lm, hub, anybit, tmp_path):
    source, out = hub("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "out"
    anybit("quantize", source, "-o", out, "--to", "mlx", "--format", "int6", "--effort", "fast")
    model, tokenizer = mlx_lm.load(str(out))
    assert tokenizer.encode(TEXT) == Tokenizer(source).encode(TEXT)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    assert "Paris" in mlx_lm.generate(model, tokenizer, prompt, max_tokens=10)
    assert json.loads((out / "config.json").read_text())["quantization"]["bits"] == 6
