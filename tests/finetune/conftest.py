import json

import pytest

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@pytest.fixture
def sums(tmp_path):
    """A JSON Lines file whose answers a tiny model can learn."""
    records = [
        {"prompt": f"Is {number} {'very ' * (number % 5)}odd?", "completion": " Maybe so."}
        for number in range(41)
    ]
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture
def chat_llama(quantized_llama):
    """With a template that, as real ones do, cues the assistant only when asked to."""
    (quantized_llama / "chat_template.jinja").write_text(TEMPLATE)
    return quantized_llama
