"""A program that follows a release's manual keeps working."""

from pathlib import Path

import pytest
from surface import surface

RELEASED = (Path(__file__).with_name("version1") / "surface.txt").read_text("utf-8").splitlines()


def test_every_released_name_argument_flag_route_and_variable_is_still_there(anybit):
    pytest.importorskip("starlette")
    assert "POST /v1/completions" in RELEASED
    assert sorted(set(RELEASED) - set(surface())) == []
