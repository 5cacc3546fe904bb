"""Keys, and the headers that browsers add. Every request goes to this test's own server."""

import contextlib
import json

import pytest

BODY = json.dumps({"model": "tiny", "prompt": "a", "max_tokens": 1})
ORIGINS = "https://chat.example.com", "https://*.lab.test", "http://198.51.100.*"
ALLOWED = [word for each in ORIGINS for word in ("--allow-origin", each)]
BROWSER = {"User-Agent": "Mozilla/5.0 (X11) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0"}


@pytest.fixture(scope="module")
def keyless(serving, tiny):
    return serving(tiny, *ALLOWED, key=None)


@pytest.fixture(scope="module")
def keyed(serving, tiny):
    return serving(tiny, *ALLOWED)


def ask(server, headers, method="POST", path="/v1/completions"):
    body = BODY if method == "POST" else None
    with contextlib.closing(server.send(method, path, body, headers)) as connection:
        response = connection.getresponse()
        return response.status, response.headers, response.read()


@pytest.mark.parametrize(
    "origin",
    [
        *("http://localhost:5173", "http://127.0.0.1:3000", "http://[::1]", "tauri://localhost"),
        *("https://chat.example.com", "https://a.lab.test", "http://198.51.100.7:3000"),
    ],
)
def test_loopback_and_named_origins_may_read_the_answer(keyless, origin):
    status, headers, _ = ask(keyless, {"Origin": origin})
    assert (status, headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    "origin",
    [
        *("https://other.test", "null", "http://localhost.other.test", "http://chat.example.com"),
        *("https://chat.example.com.other.test", "http://127.0.0.1.other.test", "http://[", ""),
        *("http://192.0.2.7", "http://198.51.100.other.test"),
    ],
)
def test_without_a_key_no_other_page_starts_a_generation(keyless, origin):
    before = keyless.metric("anybit_prompt_tokens_total")
    status, headers, data = ask(keyless, {"Origin": origin, "Content-Type": "text/plain"})
    assert status == 403 and b"--allow-origin" in data
    assert "access-control-allow-origin" not in headers
    assert keyless.metric("anybit_prompt_tokens_total") == before


@pytest.mark.parametrize(
    ("host", "status"), [("192.0.2.7:8000", 200), ("[2001:db8::1]", 200), ("rebound.test", 403)]
)
def test_the_servers_own_page_works_by_address_but_not_by_a_strangers_name(keyless, host, status):
    assert ask(keyless, {"Host": host, "Origin": f"http://{host}"})[0] == status
    assert ask(keyless, {"Host": host} | BROWSER, "GET", "/v1/models")[0] == status
    assert ask(keyless, {"Host": host})[0] == 200  # a program, as from another container


@pytest.mark.parametrize(
    ("site", "mode", "status"),
    [
        *(("cross-site", mode, 403) for mode in ("no-cors", "navigate")),
        ("none", "navigate", 200),  # typed
        ("cross-site", "cors", 200),  # a desktop app, since a browser would add the origin
    ],
)
def test_another_sites_image_or_link_loads_no_model(keyless, site, mode, status):
    headers = BROWSER | {"Sec-Fetch-Site": site, "Sec-Fetch-Mode": mode}
    assert ask(keyless, headers, "GET", "/tokenizer_info")[0] == status
    assert ask(keyless, headers, "GET", "/")[0] == 200


def test_behind_a_proxy_the_page_needs_the_flag_or_a_key(keyless, keyed):
    assert ask(keyless, {"Host": "chat.example.com"} | BROWSER, "GET", "/v1/models")[0] == 200
    status, headers, _ = ask(keyed, {"Host": "proxy.test", "Origin": "https://proxy.test"})
    assert status == 200 and "access-control-allow-origin" not in headers


def test_a_preflight_needs_no_key_and_a_refusal_can_be_read(keyed):
    page = {"Authorization": "", "Origin": "https://chat.example.com"}
    asked = page | {"Access-Control-Request-Headers": "authorization,x-stainless-os"}
    status, headers, _ = ask(keyed, asked, "OPTIONS")
    assert status == 204 and "POST" in headers["access-control-allow-methods"]
    assert headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    assert headers["access-control-allow-origin"] == page["Origin"]
    assert ask(keyed, asked | {"Origin": "https://other.test"}, "OPTIONS")[0] == 403
    status, headers, _ = ask(keyed, page)
    assert (status, headers["access-control-allow-origin"]) == (401, page["Origin"])


def test_the_key_may_come_in_either_header(keyed):
    key = keyed.client.api_key
    assert ask(keyed, {"Authorization": "", "x-api-key": key})[0] == 200
    assert ask(keyed, {"Authorization": "", "x-api-key": key + "s"})[0] == 401
    assert ask(keyed, {"Authorization": f"Basic {key}"})[0] == 401
