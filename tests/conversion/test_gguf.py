import json

import gguf
import numpy as np
import pytest
import torch
import transformers as tf
from architectures import IDS, MODELS, error_of, random_model
from foreign import GGUF_SETTINGS, as_llama_cpp_writes, imported, write_gguf
from gguf import GGMLQuantizationType as Type
from gguf_families import FLOATS, random_blocks, written
from oracle import relative_error

import anybit
from anybit.engine.params import ModelDefaults
from anybit.engine.text.tokenizer import Tokenizer


@pytest.mark.parametrize(
    ("name", "target", "error"),
    [
        ("Q4_0", "int4", 0),
        ("Q5_0", "int5", 0),
        ("Q8_0", "int8", 0),
        ("IQ4_NL", "nf4", 0),
        ("MXFP4", "mx4", 0),
        ("Q4_1", "int4+offsets", 2**-11),
        ("Q5_1", "int5+offsets", 2**-11),
        ("Q4_K", "int4+offsets", 2**-11),
        ("Q5_K", "int5+offsets", 2**-11),
        ("IQ4_XS", "nf4", 2**-11),
        ("Q6_K", "int8", 0.01),
        ("Q3_K", "int5", 0.06),
        ("Q2_K", "any4", 0.1),
        ("IQ2_XS", "any4", 0.1),
    ],
)
def test_each_type_has_the_packages_values(tmp_path, name, target, error):
    data = random_blocks(Type[name], 8, 512)
    tensors = {"token_embd.weight": (data, Type[name])}
    report, values = imported(write_gguf(tmp_path / "a.gguf", "llama", GGUF_SETTINGS, tensors))
    expected = torch.from_numpy(gguf.dequantize(data, Type[name]))
    measured, [change] = (
        relative_error(values["model.embed_tokens.weight"], expected),
        report.changes,
    )
    assert measured <= error and change.error == pytest.approx(measured, rel=0.02)
    assert (change.source, change.target, change.codes_kept) == (name, target, error < 0.001)


THETA, WINDOW = {"{}.rope.freq_base": 500.0}, {"{}.attention.sliding_window": 37}
GEMMA = WINDOW | {"{}.attention.key_length": 32}
EXPERTS = {"{}.expert_count": 4, "{}.expert_used_count": 2}
YARN = {"{}.rope.scaling.type": "yarn", "{}.rope.scaling.factor": 4.0}
# The GGUF architecture, changes to the model, and what the file says beside the usual.
CASES = {
    "llama-3": ("llama", {}, THETA),
    "llama-yarn": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        THETA | YARN | {"{}.rope.scaling.original_context_length": 256},
    ),
    "qwen2": ("qwen2", {"use_sliding_window": False}, {}),
    "qwen3": ("qwen3", {}, {"{}.attention.key_length": 128}),
    "gemma2": (
        "gemma2",
        {"query_pre_attn_scalar": 32},
        GEMMA | {"{}.attn_logit_softcapping": 2.0, "{}.final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3",
        {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6, "num_hidden_layers": 6},
        GEMMA | {"{}.rope.freq_base": 1e6, "{}.rope.scaling.factor": 8.0},
    ),
    "phi3": ("phi3", {}, WINDOW),
    "mixtral": ("llama", {"sliding_window": None}, EXPERTS | {"{}.rope.freq_base": 1e6}),
    "qwen3-moe-normalized": (
        "qwen3moe",
        {"use_sliding_window": False, "mlp_only_layers": [], "num_experts": 4},
        EXPERTS | {"{}.expert_feed_forward_length": 40},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_architecture_gives_the_originals_logits(tmp_path, monkeypatch, name):
    (architecture, changes, more), (kind, settings) = CASES[name], MODELS[name]
    monkeypatch.setitem(MODELS, name, (kind, settings | changes))
    model = random_model(name)
    values, tensors = as_llama_cpp_writes(model, tmp_path / "float", architecture)
    if name == "llama-3":
        plain = 500.0 ** -(torch.arange(9) / 9)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
    imported(write_gguf(tmp_path / "a.gguf", architecture, values | more, tensors))
    assert error_of(tmp_path / "a.gguf", model, IDS[:100], steps=()) < 3e-3
    again = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", dtype=torch.float32, attn_implementation="eager"
    )
    ids = torch.tensor([IDS[:100]])
    assert relative_error(again(ids).logits, model(ids).logits) < 1e-4


def test_quantized_rows_of_q_are_put_back_in_order_across_split_files(tmp_path):
    weight = torch.randn(64, 64)
    paired = weight.view(4, 2, 8, 64).transpose(1, 2).reshape(64, 64).numpy()
    tensors = FLOATS | {"blk.0.attn_q.weight": (gguf.quantize(paired, Type.Q8_0), Type.Q8_0)}
    write_gguf(tmp_path / "a.gguf", "llama", GGUF_SETTINGS, tensors, split_max_tensors=1)
    _, values = imported(tmp_path / "a-00001-of-00002.gguf")
    assert relative_error(values["model.layers.0.self_attn.q_proj.weight"], weight) < 0.01
    with pytest.raises(anybit.AnybitError, match="name the first"):
        imported(tmp_path / "a-00002-of-00002.gguf")


TEXTS = ["Hello, world!  It's 2026:\n\tnaïve 日本語 🦙", "x=1234567;   done \n\n"]


def test_a_byte_level_tokenizer_and_its_template_are_the_originals(tmp_path, hub):
    source = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    original, stored = Tokenizer(source), json.loads((source / "tokenizer.json").read_bytes())
    ids = stored["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    values = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [
            3 if each in original.special_tokens else 1 for each in tokens
        ],
        "tokenizer.ggml.merges": stored["model"]["merges"],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": original.chat_templates["default"],
    }
    imported(write_gguf(tmp_path / "a.gguf", "llama", GGUF_SETTINGS | values, FLOATS))
    ours, theirs = Tokenizer(tmp_path / "out"), tf.AutoTokenizer.from_pretrained(tmp_path / "out")
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text) == original.encode(text)
        assert ours.decode(ours.encode(text)) == text
    chat = [{"role": "user", "content": TEXTS[0]}]
    assert ours.encode_chat(chat) == original.encode_chat(chat)
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [
        2,
        0,
    ]


def test_a_sentencepiece_tokenizer_merges_by_score_and_falls_back_on_bytes(tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -1.0, "▁a": -2.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    values = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * 259 + list(pieces.values()),
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "tokenizer.ggml.bos_token_id": 1,
    }
    imported(write_gguf(tmp_path / "a.gguf", "llama", GGUF_SETTINGS | values, FLOATS))
    ours, theirs = Tokenizer(tmp_path / "out"), tf.AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = ours.encode("abc é</s>")
    assert [tokens[each] for each in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "</s>"]
    assert theirs.encode("abc é</s>") == ids and ours.decode(ids) == "abc é"


BYTE_LEVEL = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": ["a"]}


@pytest.mark.parametrize(
    ("architecture", "values", "tensors", "name"),
    [
        ("mamba", {}, {}, "mamba"),
        ("llama", {"general.type": "adapter"}, {}, "adapter"),
        ("llama", {"{}.attention.head_count_kv": [1, 2]}, {}, "head_count_kv"),
        ("llama", {"{}.rope.scaling.type": "ntk"}, {}, "ntk"),
        ("llama", {"{}.rope.freq_scale": 0.5}, {}, "llama.rope.freq_scale"),
        ("qwen2", {"{}.rope.freq_base_swa": 5.0}, {}, "freq_base_swa"),
        ("llama", {"{}.rope.scaling.alpha": 1000.0}, {}, "alpha"),
        ("llama", {"{}.rope.scaling.attn_factor": 1.5}, {}, "attn_factor"),
        ("llama", {"tokenizer.ggml.model": "rwkv"}, {}, "rwkv"),
        ("llama", BYTE_LEVEL | {"tokenizer.ggml.pre": "viking"}, {}, "viking"),
        ("llama", {}, {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "attn_sinks"),
        ("llama", {}, {"output.weight": np.ones((8, 64), np.int16)}, "I16"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name(tmp_path, architecture, values, tensors, name):
    path = write_gguf(tmp_path / "a.gguf", architecture, GGUF_SETTINGS | values, FLOATS | tensors)
    with pytest.raises(anybit.AnybitError, match=f"cannot import .*{name}"):
        imported(path)


@pytest.mark.parametrize(
    ("architecture", "values", "key", "wanted"),
    [
        ("gemma2", {}, "attn_logit_softcapping", 50),
        ("gemma2", {}, "final_logit_softcapping", 30),
        ("gemma3", {}, "final_logit_softcapping", None),
        (
            "llama",
            {"{}.rope.scale_linear": 4.0, "{}.rope.scaling.finetuned": True},
            "rope_parameters",
            {"rope_theta": 1e4, "rope_type": "linear", "factor": 4},
        ),
        (
            "gemma3",
            {"{}.rope.global.freq_base": 5e5, "{}.rope.local.freq_base": 2e4},
            "rope_parameters",
            {
                "full_attention": {"rope_theta": 5e5, "rope_type": "default"},
                "sliding_attention": {"rope_theta": 2e4, "rope_type": "default"},
            },
        ),
    ],
)
def test_older_files_settings_are_read(tmp_path, architecture, values, key, wanted):
    assert written(tmp_path, "config.json", architecture, **values)[key] == wanted


@pytest.mark.parametrize(
    ("stated", "wanted"),
    [
        ({}, (0, 0, 1, 0, 1)),
        (
            {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1},
            (0.6, 20, 0.95, 0.05, 1.1),
        ),
        ({"temp": 0.0, "top_k": 20, "penalty_repeat": 1.1, "penalty_last_n": 0}, (0, 0, 1, 0, 1)),
    ],
)
def test_the_files_sampling_is_the_default(tmp_path, stated, wanted):
    written(tmp_path, "config.json", **{f"general.sampling.{k}": v for k, v in stated.items()})
    params = ModelDefaults.read(tmp_path / "out").params
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    assert tuple(getattr(params, name) for name in names) == wanted
    tf.GenerationConfig.from_pretrained(tmp_path / "out").validate(strict=True)


@pytest.mark.parametrize(
    ("adds_bos", "opening", "start"),
    [(True, "", ["<s>"]), (True, "{{ bos_token }}", ["<s>"]), (False, "", [])],
)
def test_a_chat_has_one_bos_and_its_markers_whatever_their_type(tmp_path, adds_bos, opening, start):
    tokens = ["<unk>", "<s>", "</s>", "<|user|>", "<|end|>", "▁", "a", "▁a"]
    values = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 1],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": adds_bos,
        "tokenizer.chat_template": f"  {{% if true %}}{opening}<|user|>"
        "{{ messages[0].content }}<|end|>{% endif %}",
    }
    assert written(tmp_path, "generation_config.json", **values)["eos_token_id"] == [2, 4]
    ours, theirs = Tokenizer(tmp_path / "out"), tf.AutoTokenizer.from_pretrained(tmp_path / "out")
    chat = [{"role": "user", "content": "a"}]
    ids = ours.encode_chat(chat)
    assert [tokens[each] for each in ids] == [*start, "<|user|>", "▁a", "<|end|>"]
    assert theirs.apply_chat_template(chat, return_dict=False) == ids and ours.decode(ids) == "a"
