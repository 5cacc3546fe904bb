"""Every causal type in Transformers runs, and the manual's table says how."""

import pytest
from every_model import TYPES
from every_route import manual_rows, row


@pytest.mark.slow
@pytest.mark.parametrize("kind", TYPES)
def test_the_engine_gives_transformers_tokens_by_the_route_in_the_manual(kind):
    assert row(kind) == manual_rows().get(kind), f"Run: python tests/every_route.py --write {kind}"
