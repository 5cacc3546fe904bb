"""The manual's examples run, in order, in one folder."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_python_examples_run(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    examples = [
        code
        for page in pages
        for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
    ]
    assert len(examples) >= 6
    for code in examples:
        exec(code.replace(MODEL, tiny_llama.as_posix()), {})
