import json

import tokenizers
from tokenizers import normalizers
from transformers import AutoTokenizer

from anybit.engine.text.tokenizer import Tokenizer


def test_a_llama_2_style_tokenizer_gives_transformers_ids(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            {piece: index for index, piece in enumerate(pieces)}, [("▁", "a")], unk_token="<unk>"
        )
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.add_special_tokens(pieces[:3])
    backend.save(str(tmp_path / "tokenizer.json"))
    added = {"7": {"content": "<tool>", "special": True, "normalized": False}}
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    for text in ("a b", " a", "a</s>a b", "<tool>b"):
        assert Tokenizer(tmp_path).encode(text, False) == AutoTokenizer.from_pretrained(
            tmp_path
        ).encode(text, add_special_tokens=False)


def test_special_tokens_come_only_from_the_template_or_on_request(tiny_llama):
    tokenizer = Tokenizer(tiny_llama)
    ids = tokenizer.encode_chat([{"role": "user", "content": "a<end>b <end>"}])
    assert ids.count(0) == 1 and tokenizer.decode(ids) == "user: a<end>b <end>assistant: "
    assert tokenizer.decoder(["<end>"])(ids) == "user: a<end>b <end><end>assistant: "
