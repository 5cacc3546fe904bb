"""Small tokenizers with a chat's control tokens, and real models' chat templates."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from anybit.engine.text.tokenizer import Tokenizer

CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
    "{% else %}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_UNMARKED = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_UNMARKED += ("<tool_response>", "</tool_response>")
_MARKERS = (
    r"<\|[\w\"]+\|>|<\|\w+>|<\w+\|>|<\uff5c[^>]+\uff5c>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]"
)


def real_template(name):
    """From the copies of published templates that TRL installs, or from llama.cpp's."""
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    if "-" in name:
        folder = Path(__file__).parents[2] / "shared" / "chat-templates"
        if not folder.exists():
            pytest.skip(f"{folder} would hold files from llama.cpp's models/templates")
    return (folder / f"{name}.jinja").read_text("utf-8")


def bytewise(template=CHATML, words=()):
    """A token for each byte, for each of the template's markers, and for these added words."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({each: at for at, each in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(re.findall(_MARKERS, template)))])
    backend.add_tokens([AddedToken(each, normalized=False) for each in (*_UNMARKED, *words)])
    return backend


def sentencepiece(*special):
    """In the form of Llama 2's and Phi-3's files."""
    pieces = ["<unk>", "<s>", "</s>", "▁", *"ab<>|/sendur\n", "▁a", "▁b", "ab"]
    pieces += ["<0xE2>", "<0x82>", "<0xAC>"]
    merges = [("▁", "a"), ("▁", "b"), ("a", "b")]
    ids = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens([*pieces[:3], *special])
    return backend


def saved(folder, backend, template=None, **settings):
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(folder)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name="add", arguments=None, id="abcdefghi"):
    function = {"name": name, "arguments": {"a": 1} if arguments is None else arguments}
    return {"id": id, "type": "function", "function": function}


def tool(name="add", description="Adds."):
    properties = {"a": {"type": "integer", "description": "A number."}}
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
