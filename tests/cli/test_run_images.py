import io
import json
import shutil
import sys

import pytest
from vision_models import asked, build, drawing, picture

from anybit import Engine, QuantConfig, SamplingParams
from anybit.apps import chat
from anybit.integrations.transformers.quantize import quantize_to_folder

SHORT = ("--max-tokens", 8, "--temperature", 0)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    build("idefics3", (folder := tmp_path_factory.mktemp("seeing")) / "float")
    quantize_to_folder(str(folder / "float"), folder / "model", QuantConfig(effort="fast"))
    return folder / "model"


@pytest.fixture
def photos(tmp_path):
    for seed in (0, 1):
        picture(seed).save(tmp_path / f"{seed}.png")
    return [each for seed in (0, 1) for each in ("--image", tmp_path / f"{seed}.png")]


def test_the_images_go_before_the_prompt_in_their_order(anybit, seeing, photos):
    chats = [[asked(picture(first), picture(1 - first), "What?")] for first in (0, 1)]
    answers = Engine.from_pretrained(seeing).generate(
        chats, SamplingParams(max_tokens=8, temperature=0)
    )
    out = anybit("run", seeing, "What?", *photos, *SHORT)
    assert answers[0].text + "\n" == out != answers[1].text + "\n"


def test_a_chat_shows_them_with_its_first_message(anybit, seeing, photos, monkeypatch):
    chats, reply = [], chat.Chat.reply
    monkeypatch.setattr(chat.Chat, "reply", lambda *args: chats.append(args[0]) or reply(*args))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"one\ntwo\n")))
    anybit("run", seeing, *photos, *SHORT)
    first, _, second, _ = (each["content"] for each in chats[0].messages)
    assert [each["type"] for each in first] == ["image", "image", "text"] and second == "two"


def test_mistakes_are_named(anybit, quantized_llama, photos):
    assert "cannot see" in anybit("run", quantized_llama, "What?", *photos, fails=True)
    # Before the model is looked for, and perhaps quantized.
    assert "'gone.jpg'" in anybit("run", "./none", "What?", "--image", "gone.jpg", fails=True)


@pytest.mark.slow
def test_text_alone_needs_neither_the_tower_nor_transformers(seeing, python):
    code = f"""if True:
        import sys
        from anybit.cli import main
        assert not main(["run", {str(seeing)!r}, "Hello", "--max-tokens", "3"])
        print({{"transformers", "PIL"}} & set(sys.modules))
    """
    python(code)  # which may trace the model
    assert python(code).stdout.endswith("set()\n")


@pytest.mark.slow
def test_smolvlm_describes_a_picture(anybit, hub, tmp_path):
    folder = shutil.copytree(hub("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path / "smolvlm")
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"do_image_splitting": False}))  # one tile, not 17
    for picture_of, words in [
        (drawing("ellipse", "red", "STOP"), ("red", "stop")),
        (drawing("rectangle", "blue"), ("blue", "square")),
    ]:
        picture_of.save(photo := tmp_path / "photo.jpg")
        options = "--image", photo, "--max-tokens", 40, "--effort", "fast"
        out = anybit("run", folder, "Describe this picture.", *options)
        assert all(each in out.lower() for each in words), out
