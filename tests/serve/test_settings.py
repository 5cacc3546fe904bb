import pytest

from anybit import AnybitError
from anybit.serve.models.catalog import public_name
from anybit.serve.settings import Settings


def test_the_key_comes_from_the_variable_unless_it_is_given(monkeypatch):
    monkeypatch.setenv("ANYBIT_API_KEY", " secret\n")
    assert Settings().api_key == "secret"
    assert Settings(api_key="other").api_key == "other"


@pytest.mark.parametrize("key", ["", " ", "schlüssel"])
def test_a_key_that_no_client_could_send_is_refused(monkeypatch, key):
    monkeypatch.setenv("ANYBIT_API_KEY", key)
    with pytest.raises(AnybitError, match="empty, or not ASCII"):
        Settings()


def test_the_default_name_shows_no_path_and_no_revision(tmp_path):
    assert public_name(f"{tmp_path}/") == tmp_path.name
    assert public_name("owner/model@v2") == "owner/model"


def test_origins_are_read_as_people_type_them():
    typed = [" HTTPS://Chat.Example.com:443/", "http://a.test:80, http://[::1]:8080", "*"]
    assert Settings(origins=typed).origins == (
        *("https://chat.example.com", "http://a.test", "http://[::1]:8080", "*"),
    )
    for wrong in ("example.com", "https://example.com/chat", ""):
        with pytest.raises(AnybitError, match="is no origin"):
            Settings(origins=[wrong])
