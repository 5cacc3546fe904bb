import pytest

from anybit import AnybitError
from anybit.serve.settings import Settings, public_name


def test_the_key_comes_from_the_variable_unless_it_is_given(monkeypatch):
    monkeypatch.setenv("ANYBIT_API_KEY", " secret\n")
    assert Settings(name="a").api_key == "secret"
    assert Settings(name="a", api_key="other").api_key == "other"


@pytest.mark.parametrize("key", ["", " ", "schlüssel"])
def test_a_key_that_no_client_could_send_is_refused(monkeypatch, key):
    monkeypatch.setenv("ANYBIT_API_KEY", key)
    with pytest.raises(AnybitError, match="empty, or not ASCII"):
        Settings(name="a")


def test_the_default_name_shows_no_path_and_no_revision(tmp_path):
    assert public_name(f"{tmp_path}/") == tmp_path.name
    assert public_name("owner/model@v2") == "owner/model"
