"""A Modelfile beside the GGUF file, since Ollama runs no Jinja and knows few templates."""

import json
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from anybit.checkpoint.staging import staged_file
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import AnybitError

_MARK = "# anybit rewrites this file with the model. Remove this line to keep your changes.\n"
_SLOT = re.compile(r"MESSAGE([0-9])")
_TURNS = ("user", "assistant", "user")
# Each #name takes a text that the model's own template puts around the messages.
_TEMPLATE = (
    "{{ if .System }}#before_system{{ .System }}#after_system{{ else }}#opening{{ end }}"
    "{{ range $at, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $at)) 1 }}"
    '{{ if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}#after_answer{{ end }}'
    '{{ else if ne .Role "system" }}{{ .Content }}{{ if $last }}#cue{{ else }}#before_answer'
    "{{ end }}{{ end }}{{ end }}"
)


def write_modelfile(output: Path, source: Path) -> None:
    """Only for a model that chats. One that somebody else wrote is left alone."""
    tokenizer, path = Tokenizer(source), output.with_name(f"{output.stem}.Modelfile")
    if tokenizer.backend is None or not tokenizer.chat_templates:
        return
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_MARK.encode())):
        return
    if (template := _go_template(tokenizer)) is None:
        warnings.warn("For Ollama, this model needs a TEMPLATE of your own.", stacklevel=2)
        return
    with staged_file(path) as partial:
        text = f'{_MARK}FROM ./{output.name}\nTEMPLATE """{template}"""\n'
        partial.write_bytes(text.encode(errors="surrogateescape"))
    print(f"For Ollama: ollama create NAME -f {path}", file=sys.stderr)


def _go_template(tokenizer: Tokenizer) -> str | None:
    if (plain := _surroundings(tokenizer, _TURNS)) is None:
        return None
    texts = dict(zip(("opening", "before_answer", "after_answer", "cue"), plain, strict=True))
    # Where the template has no place for it at the start, it opens the first message.
    system = _surroundings(tokenizer, ("system", *_TURNS)) or [texts["opening"], "\n\n"]
    texts |= {"before_system": system[0], "after_system": system[1]}
    quoted = {name: json.dumps(text, ensure_ascii=False) for name, text in texts.items()}
    return re.sub(r"#(\w+)", lambda name: "{{ " + quoted[name[1]] + " }}", _TEMPLATE)


def _surroundings(tokenizer: Tokenizer, roles: tuple[str, ...]) -> list[str] | None:
    """The texts before, between and after the messages of such a chat, if they stay in order."""
    chat = [{"role": role, "content": f"MESSAGE{at}"} for at, role in enumerate(roles)]
    start = tokenizer.decode(tokenizer.start_ids, skip_special_tokens=False)  # Ollama adds it
    with suppress(AnybitError):
        pieces = _SLOT.split(tokenizer.render_chat(chat).removeprefix(start))
        if pieces[1::2] == [str(at) for at in range(len(roles))]:
            return pieces[::2]
    return None
