"""The chat page in Chromium, against real servers whose models write what a test tells them to."""

import io
import json
import re
import shutil
import threading
import time
from pathlib import Path

import pytest
from PIL import Image
from vision_models import build

import anybit.serve
from anybit.engine.decoding.sampler import Sampler
from anybit.engine.replies.chats import Chats

PAGE = Path(anybit.serve.__file__).parent / "page"
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
CODE = "def f(x):\n\treturn x < 1  # **not bold** " + "long " * 30
MARKDOWN = f"""## Steps
1. Some **bold**, *slanted* and `code`
   - a [link](https://example.invalid/a)

| name | size |
|---|--:|
| any4 | 4.5 |

```python
{CODE}
```"""
HOSTILE = """<script>document.title=1</script><img src=x onerror="document.title=1">
[a](javascript:document.title=1) [b](JaVaScRiPt:x) [c](data:text/html,x) [d](/metrics)
![e](https://example.invalid/?secret) [f](https://example.invalid/"onclick="x)
```"><svg/onload=x>
</code></pre><iframe>"""


def test_the_page_has_no_way_to_make_markup_and_no_outside_address():
    for path in (each for each in PAGE.iterdir() if each.suffix != ".svg"):
        forbidden = r"innerHTML|outerHTML|AdjacentHTML|DOMParser|document\.write|eval\(|https?://"
        assert not re.search(forbidden, path.read_text("utf-8")), path


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    playwright.expect.set_options(timeout=120_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture(scope="module")
def server(browser, serving, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    thinker = shutil.copytree(tiny, folder / "thinker")
    (thinker / "chat_template.jinja").write_text("{# <think></think> #}{{ messages[-1].content }}")
    build("idefics3", folder / "seer")
    return serving(thinker, tiny, folder / "seer", "--no-quantize", key=None)


class Model:
    """Writes `script`. At a ¦ it writes a space and waits for `may_go_on`. A … never ends."""

    def __init__(self):
        self.script, self.chats, self.may_go_on = "Hello.", [], threading.Event()

    def tokens(self, tokenizer):
        for character in self.script:
            if character == "¦":
                time.sleep(0.1)  # tokens that come together are sent together
                yield from tokenizer.encode(" ", False)
                self.may_go_on.wait(120)
            while character == "…":
                time.sleep(0.1)
                yield from tokenizer.encode("z", False)
            yield from tokenizer.encode(character.strip("¦"), False)
        yield tokenizer.eos_id


@pytest.fixture
def model(monkeypatch):
    model, prepare = Model(), Chats.prepare

    def scripted(self, messages, *options, **more):
        model.chats.append(messages)
        turn = prepare(self, messages, *options, **more)
        tokens = model.tokens(turn.inputs.tokenizer)
        monkeypatch.setattr(Sampler, "choose", lambda *_: next(tokens))
        return turn

    monkeypatch.setattr(Chats, "prepare", scripted)
    return model


@pytest.fixture
def visit(browser):
    """A script's error, a breach of the page's policy or a request to elsewhere fails the test."""
    contexts, faults = [], []

    def visit(server, **settings):
        home = f"http://127.0.0.1:{server.port}/"
        contexts.append(context := browser.new_context(**settings))
        context.set_default_timeout(120_000)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        context.on("request", lambda sent: home in sent.url or faults.append(sent.url))
        (page := context.new_page()).goto(home)
        return page

    yield visit
    for each in contexts:
        each.close()
    assert not faults


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def ask(page, text, waits=True):
    """Returns the answer."""
    expect(page.locator("#model option")).not_to_have_count(0)
    answer = page.locator(".assistant").nth(page.locator(".assistant").count())
    page.get_by_label("Message").fill(text)
    button(page, "Send").click()
    if waits:
        expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def said(chat):
    return [each["content"] for each in chat]


@pytest.mark.slow
class TestInChromium:
    def test_an_answer_streams_with_folded_reasoning_markdown_and_a_rate(
        self, visit, server, model
    ):
        page = visit(server, permissions=["clipboard-read", "clipboard-write"])
        model.script = f"<think>Let me see.</think>Well:¦\n{MARKDOWN}"
        answer = ask(page, "How?", waits=False)
        expect(answer.locator(".answer")).to_have_text("Well:")
        answer.locator("summary").click()
        model.may_go_on.set()
        expect(answer).to_have_attribute("aria-busy", "false")
        expect(answer.get_by_text("Let me see.")).to_be_visible()
        for selector, text in {"ol strong": "bold", "ol ul a": "link", "td.right": "4.5"}.items():
            expect(answer.locator(selector)).to_have_text(text)
        expect(answer.locator(".about")).to_contain_text(
            re.compile(rf"thinker · {len(model.script) + 1} tokens · [\d.]+ tokens/s")
        )
        button(page, "Copy code").click()
        expect(button(page, "Copy code")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == CODE
        page.reload()
        expect(page.locator(".assistant h3")).to_have_text("Steps")
        expect(page.get_by_text("Let me see.")).to_be_hidden()

    def test_a_models_text_stays_text(self, visit, server, model):
        page, model.script = visit(server), f"<think><b>x</b></think>{HOSTILE}"
        answer = ask(page, "<img src=x>")
        answer.locator("summary").click()
        expect(answer).to_contain_text("<b>x</b>")
        expect(answer).to_contain_text("<script>document.title=1</script><img src=x")
        assert not page.locator(":is(article, #chats) :is(script, img, svg, iframe, b)").count()
        assert answer.locator("a").evaluate_all("links => links.map(each => each.href)") == [
            "https://example.invalid/?secret",
            "https://example.invalid/%22onclick=%22x",
        ]
        assert page.title() == "anybit"

    def test_markdown_as_models_write_it(self, visit, server):
        render = """async texts => {
            const { renderMarkdown } = await import("./page/markdown.js");
            return texts.map(text => renderMarkdown(text).map(each => each.outerHTML).join(""));
        }"""
        cases = [
            "***a** b* and *c **d** e*",
            "<p><em><strong>a</strong> b</em> and <em>c <strong>d</strong> e</em></p>",
            r"a_b_c 2*3*4 a * b \*x\* \(y\) **open",
            r"<p>a_b_c 2*3*4 a * b *x* \(y\) **open</p>",
            "`` a`b `` ~~no~~ `**x**`",
            "<p><code>a`b</code> <del>no</del> <code>**x**</code></p>",
            "(see **http://a.invalid/b_(c)**).",
            "<p>(see <strong><a>http://a.invalid/b_(c)</a></strong>).</p>",
            "Do:\r\n- a\r\n\r\n- b\r\n\t- c\r\nEnd",
            "<p>Do:</p><ul><li><p>a</p></li><li><p>b</p><ul><li><p>c</p></li></ul></li></ul>"
            "<p>End</p>",
            "> a\n> # b\n***",
            "<blockquote><p>a</p><h2>b</h2></blockquote><hr>",
            "a|b\n-|-\n`x\\|y`|",
            "<table><thead><tr><th>a</th><th>b</th></tr></thead>"
            "<tbody><tr><td><code>x|y</code></td></tr></tbody></table>",
            "1. a\n   ````\n    b\n   ```",
            "<ol><li><p>a</p><pre><code> b\n```</code></pre></li></ol>",
        ]
        page = visit(server)
        frame = r'</?(div|span)\b[^>]*>|<button.*?</button>| \w+="[^"]*"'
        found = [re.sub(frame, "", each) for each in page.evaluate(render, cases[::2])]
        assert found == cases[1::2]
        pieces = ("> ", "- ", "*a ", "[", "[a](", "`", "` ``", " ", "|-\n", "http://", "**a*", "~")
        assert all(page.evaluate(render, [each * 10_000 + "x" for each in pieces]))
        assert all(page.evaluate(render, [MARKDOWN[:end] for end in range(1, len(MARKDOWN))]))

    def test_the_keyboard_alone_sets_sends_and_stops(self, visit, server, model):
        page, model.script = visit(server), "Once…"
        expect(page.locator("#model option")).to_have_text(["thinker", "tiny", "seer"])
        for key in ("Shift+Tab", "Shift+Tab", "Shift+Tab", "ArrowDown", "Tab", "Enter"):
            page.keyboard.press(key)
        page.keyboard.type("Be brief.")
        for key in ("Tab", "Tab", "a", "Shift+Enter", "b", "Enter"):
            page.keyboard.press(key)
        expect(page.locator(".answer")).to_contain_text("Oncez")
        page.keyboard.press("Escape")
        expect(page.locator(".about")).to_contain_text(re.compile("tiny.*stopped"))
        server.wait_for("anybit_running", 0)
        model.script = "Fine."
        assert "limit is" in ask(page, "x" * 600).locator(".problem").inner_text()
        ask(page, "c")
        system, first, begun, last = said(model.chats[-1])
        assert (system, first, begun.rstrip("z"), last) == ("Be brief.", "a\nb", "Once", "c")
        model.script = "Better."
        button(page, "Try again").click()
        expect(page.locator(".answer").last).to_have_text("Better.")
        assert model.chats[-1] == model.chats[-2]

    def test_chats_are_kept_apart_and_two_tabs_lose_none(self, visit, server, model):
        page = visit(server)
        ask(page, "first")
        button(page, "New chat").click()
        ask(page, "second")
        (other := page.context.new_page()).goto(page.url)
        ask(other, "there")
        page.bring_to_front()
        ask(page, "here")
        page.reload()
        expect(page.locator("#chats .title")).to_have_text(["second", "second", "first"])
        expect(page.locator(".user")).to_have_text(["second", "here"])
        page.locator("#chats .title").nth(1).click()
        expect(page.locator(".user")).to_have_text(["second", "there"])
        page.once("dialog", lambda dialog: dialog.accept())
        button(page, "Delete first").click()
        ask(page, "more")
        page.reload()
        expect(page.locator("#chats .title")).to_have_text(["second", "second"])

    def test_a_full_store_is_told_and_the_chat_is_offered_as_a_file(self, visit, server, model):
        page = visit(server)
        tools, origin = page.context.new_cdp_session(page), page.url.rstrip("/")
        tools.send("Storage.overrideQuotaForOrigin", {"origin": origin, "quotaSize": 1})
        ask(page, "precious")
        expect(page.get_by_role("alert")).to_contain_text("could not save")
        with page.expect_download() as download:
            button(page, "Download it").click()
        (chat,) = json.loads(download.value.path().read_text())
        assert [each["text"] for each in chat["messages"]] == ["precious", "Hello."]
        tools.send("Storage.overrideQuotaForOrigin", {"origin": origin})
        ask(page, "again")
        expect(page.locator("#unsaved")).to_be_hidden()

    def test_images_reach_a_model_that_sees_upright_and_shrunk(self, visit, server, model):
        from anybit.data.images import read_images

        page = visit(server)
        page.get_by_label("Model").select_option("seer")
        (turned := Image.Exif())[0x0112] = 6
        Image.new("RGB", (4096, 1024), "red").save(photo := io.BytesIO(), "JPEG", exif=turned)
        files = [("notes.txt", b"words"), ("photo.jpg", photo.getvalue())]
        with page.expect_file_chooser() as chooser:
            button(page, "Add images").click()
        chooser.value.set_files(
            [{"name": n, "mimeType": "image/jpeg", "buffer": b} for n, b in files]
        )
        expect(page.locator("#attached img")).to_have_count(1)
        expect(page.get_by_role("alert")).to_contain_text("notes.txt is not an image")
        expect(ask(page, "What?").locator(".problem")).to_be_empty()
        ((image, text),) = said(model.chats[-1])
        assert read_images([image["image_url"]["url"]], False)[0].size == (512, 2048)
        page.reload()
        expect(page.locator(".user img")).to_be_visible()
        page.locator("#model").select_option("tiny")
        ask(page, "And?")
        assert said(model.chats[-1])[0] == text["text"] == "What?"
        expect(page.get_by_role("alert")).to_contain_text("without its images")

    def test_the_key_is_asked_for_and_kept_for_the_tab(self, visit, serving, tiny, model):
        page = visit(serving(tiny, key="sesame"))
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_be_hidden()
        page.reload()
        expect(ask(page, "Hi").locator(".answer")).to_have_text("Hello.")
        assert "sesame" not in page.evaluate("JSON.stringify(localStorage) + location.href")

    def test_a_phone_shows_it_all_without_scrolling_sideways(self, visit, server, model):
        page, model.script = visit(server, color_scheme="dark", **PHONE), MARKDOWN
        ask(page, "W" * 200)
        for selector in ("html", "#scroller"):
            assert page.locator(selector).evaluate("each => each.scrollWidth") <= 360
        for control in (button(page, "Send"), page.locator("#model"), button(page, "Try again")):
            expect(control).to_be_in_viewport(ratio=1)
        expect(button(page, "New chat")).to_be_hidden()
        button(page, "Chats").tap()
        button(page, "New chat").tap()
        expect(page.locator("#welcome")).to_be_visible()
