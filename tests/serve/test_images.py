import base64
import io
import socket

import openai
import pytest
from vision_models import asked, build, picture

from anybit import Engine, SamplingParams


def data_url(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def look(server, url, model="llava"):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    answer = server.client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": content}], max_tokens=12
    )
    return answer.choices[0].message.content


def started(serving, root, family):
    build(family, root / family)
    return serving(root / family, "--no-quantize"), Engine.from_pretrained(root / family)


@pytest.fixture(scope="module")
def llava(serving, tmp_path_factory):
    return started(serving, tmp_path_factory.mktemp("sees"), "llava")


def wanted(engine, image):
    return engine.generate([asked(image, "What?")], SamplingParams(max_tokens=12))[0].text


def test_a_data_url_is_seen_as_the_engine_sees_it_even_past_four_megabytes(llava):
    server, engine = llava
    small, large = picture(1), picture(2, (1400, 1000))
    assert len(data_url(large, "BMP")) > 2**22
    found = [look(server, data_url(small)), look(server, data_url(large, "BMP"))]
    assert found == [wanted(engine, small), wanted(engine, large)] and found[0] != found[1]
    assert server.client.models.retrieve("llava").vision


def test_no_url_is_fetched_and_no_path_is_opened(llava, tmp_path):
    picture(1).save(path := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ours = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for url in (str(path), path.as_uri(), ours):
            with pytest.raises(openai.BadRequestError, match="data URL"):
                look(llava[0], url)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Running on Transformers")
def test_a_model_whose_graph_cannot_take_images_moves_to_the_eager_route(serving, tmp_path):
    server, engine = started(serving, tmp_path, "qwen3_vl")
    assert server.pool.loaded[0].engine.route == "native"
    assert look(server, data_url(picture(1)), "qwen3_vl") == wanted(engine, picture(1))
    server.wait_for("anybit_models_loaded", 1)
    assert server.pool.loaded[0].engine.route == "eager"
