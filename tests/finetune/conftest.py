import json

import pytest


@pytest.fixture
def sums(tmp_path):
    """A JSON Lines file whose answers a tiny model can learn."""
    records = [
        {"prompt": f"Is {number} {'very ' * (number % 5)}odd?", "completion": " Maybe so."}
        for number in range(41)
    ]
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path
