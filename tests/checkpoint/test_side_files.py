import codecs
import json
import re
from pathlib import Path

import pytest
import transformers
from huggingface_hub import ModelCard

from anybit.checkpoint.card import hub_source, write_card
from anybit.checkpoint.side_files import copy_side_files

COMMIT = "0123456789" * 4
PRIVATE = (
    *("service-account.json", "hf_token.txt", "train.json", "trainer_state.json", "dict.txt"),
    *("LICENSE_KEY.txt", "license.json", "ranker.model", "prompt.jinja", ".env", "modeling.py"),
    *("checkpoint-5/config.json", "1_Pooling/train.json", "additional_chat_templates/notes.txt"),
)


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def copied(tmp_path, files):
    copy_side_files(fill(tmp_path / "source", files), out := tmp_path / "out")
    paths = filter(Path.is_file, out.rglob("*"))
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in paths}


def test_only_what_a_model_is_loaded_from_and_its_licence_are_copied(tmp_path):
    needed = dict.fromkeys(
        [
            *("config.json", "tokenizer.json", "preprocessor_config.json", "chat_template.jinja"),
            *("additional_chat_templates/tool_use.jinja", "qformer_tokenizer/vocab.txt"),
            *("sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/model.safetensors"),
            *("3_Dense/pytorch_model.bin", "LICENSE", "licence.md", "LICENSE-MODEL", "Notice.txt"),
        ],
        b"needed",
    )
    paths = "", "1_Pooling", "2_Dense", "3_Dense", "..", "../source/checkpoint-5", "check*"
    needed["modules.json"] = json.dumps([{"path": each} for each in paths]).encode()
    (tmp_path / "config.json").write_text("outside")
    others = dict.fromkeys([*PRIVATE, "2_Dense/pytorch_model.bin"], b"private")
    assert copied(tmp_path, needed | others) == needed


@pytest.mark.parametrize("text", [b'{"key": "private"}', b'[{"path": "1_Pooling"},]'])
def test_a_modules_file_that_lists_no_modules_is_named_and_left(tmp_path, text):
    with pytest.warns(UserWarning, match=r"modules\.json is no JSON list"):
        assert not copied(tmp_path, {"modules.json": text, "1_Pooling/config.json": b"{}"})


def test_every_file_that_a_tokenizer_of_transformers_reads_is_copied(tmp_path):
    names = set()
    for path in Path(transformers.__file__).parent.rglob("tokenization_*.py"):
        for table in re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", path.read_text("utf-8"), re.S):
            names |= set(re.findall(r':\s*"([^"]+)"', table))
    assert len(names) > 20 and copied(tmp_path, dict.fromkeys(names, b"")).keys() == names


def test_text_loses_its_byte_order_mark_and_nothing_else(tmp_path):
    text, binary = b"a\r\n\xff", codecs.BOM_UTF8 + b"\0"
    files = {"vocab.txt": codecs.BOM_UTF8 + text, "tokenizer.model": binary}
    assert copied(tmp_path, files) == {"vocab.txt": text, "tokenizer.model": binary}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_card_says_how_to_load_and_keeps_the_sources(quantized_llama, tmp_path, newline):
    front = "---\nlicense: mit\nbase_model:\n- owner/base\ntags:\n- chat\n---\n"
    own = "# Own\n\nWords\n\n---\n\nMore"
    source = tmp_path / "models--owner--tuned" / "snapshots" / COMMIT
    fill(source, {"README.md": (front + own).replace("\n", newline).encode("utf-8-sig")})
    write_card(quantized_llama, source)
    card = ModelCard.load(quantized_llama / "README.md")
    assert card.data.to_dict() == {
        "license": "mit",
        "tags": ["chat"],
        "base_model": "owner/tuned",
        "base_model_relation": "quantized",
    }
    assert card.text.rstrip().endswith(own) and "anybit run MODEL" in card.text
    write_card(export := fill(tmp_path / "export", {"config.json": b"{}"}), quantized_llama)
    text = (export / "README.md").read_text()
    assert text.count("Made with anybit") == 1 and own in text and "import anybit" not in text
    assert hub_source(export) == hub_source(source) == f"owner/tuned@{COMMIT}"
    write_card(export, quantized_llama, is_tuned=True)
    assert hub_source(export) is None  # whose weights lack the tuning


def test_notes_beside_a_local_model_stay_out_of_the_card(quantized_llama, tmp_path):
    write_card(quantized_llama, fill(tmp_path / "own", {"README.md": b"The password is here."}))
    assert "password" not in (quantized_llama / "README.md").read_text()


def test_the_cards_code_loads_the_model_and_names_no_local_path(quantized_llama, tiny_llama):
    write_card(quantized_llama, tiny_llama)
    text, names = (quantized_llama / "README.md").read_text(), {"MODEL": quantized_llama}
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names)
    assert names["model"].is_quantized and tiny_llama.name not in text
