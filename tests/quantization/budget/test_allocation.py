import copy
import json
import random
import re
from itertools import product

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import anybit
from anybit import QuantConfig
from anybit.formats import Scheme
from anybit.integrations.transformers.quantize import quantize_to_folder
from anybit.quantization.budget import costs
from anybit.quantization.budget.allocation import choose
from anybit.quantization.plan import grid_for


@pytest.mark.parametrize("settings", [{"bits": 4.4}, {"bits": 6}, {"size": "111 kB"}])
def test_the_file_lands_within_a_hundredth_below_the_budget(tiny_llama, tmp_path, settings):
    summary = quantize_to_folder(str(tiny_llama), tmp_path / "out", QuantConfig(**settings))
    budget = settings["bits"] * summary.weights / 8 if "bits" in settings else 111_000
    assert 0.99 * budget <= (tmp_path / "out/model.safetensors").stat().st_size <= budget
    assert len({each.format for each in summary.tensors if each.quantized}) > 1


def test_too_small_a_budget_states_the_smallest_size_which_then_works(tiny_llama, tmp_path):
    with pytest.raises(anybit.AnybitError, match="smallest possible size") as caught:
        quantize_to_folder(str(tiny_llama), tmp_path / "out", QuantConfig(bits=1))
    size = int(re.search(r"\(([\d,]+) bytes", str(caught.value))[1].replace(",", ""))
    summary = quantize_to_folder(str(tiny_llama), tmp_path / "out", QuantConfig(size=size))
    assert 0.99 * size <= summary.file_bytes <= size


@pytest.mark.parametrize(("skip", "size"), [(["experts"], 600_000), ([], 400_000)])
def test_experts_that_are_saved_one_by_one_count_in_the_budget(tmp_path, skip, size):
    config = transformers.MixtralConfig(
        vocab_size=2048, hidden_size=64, intermediate_size=16, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=2, num_local_experts=16,
    )  # fmt: skip
    model = transformers.MixtralForCausalLM(config)
    batches = [torch.randint(2048, (4, 64))]
    anybit.quantize(model, QuantConfig(size=size, skip=skip), calibration=batches)
    model.save_pretrained(tmp_path)
    assert 0.99 * size <= (tmp_path / "model.safetensors").stat().st_size <= size


class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 128) for _ in range(4))

    def forward(self, x):
        return sum(
            gain * layer(x) for gain, layer in zip((1, 4, 0.25, 1), self.layers, strict=True)
        )


@pytest.mark.filterwarnings("ignore:The file will be")
def test_bits_go_where_errors_matter_and_overrides_stay():
    config = QuantConfig(bits=4.8, overrides={"layers.3": "nf4"})
    model = anybit.quantize(Uneven(), config, calibration=[torch.randn(64, 256)])
    plain, loud, quiet, _ = (layer.weight.bits_per_weight for layer in model.layers)
    assert quiet + 0.9 < plain < loud - 0.9 and model.layers[3].weight.format == "nf4"


def test_a_budget_beyond_8_bits_says_so():
    with pytest.warns(UserWarning, match="8 bits need no more"):
        assert anybit.quantize(nn.Linear(64, 64), QuantConfig(bits=16)).weight.format == "int8"


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=4), st.floats(0, 1))
def test_the_choice_fits_and_is_near_the_best_of_all(importances, share):
    options = [[(100 * bits, each / 4**bits) for bits in range(2, 7)] for each in importances]
    room = int(len(options) * (200 + 400 * share))
    chosen = [own[at] for own, at in zip(options, choose(options, room, 99), strict=True)]
    fitting = (each for each in product(*options) if sum(size for size, _ in each) <= room)
    assert room - 100 < sum(size for size, _ in chosen) <= room
    best = min(sum(cost for _, cost in each) for each in fitting)
    assert sum(cost for _, cost in chosen) == pytest.approx(best)


@pytest.mark.parametrize("seed", range(20))
def test_a_few_layers_land_in_the_cheapest_way_that_there_is(seed):
    draw = random.Random(seed)
    options = [
        [(weights * bits, weights * 4.0**-bits * scale) for bits in (2, 3, 4, 5, 6, 8)]
        for weights, scale in ((draw.randint(20, 99), draw.uniform(1, 9)) for _ in range(4))
    ]
    totals = [np.sum(each, 0) for each in product(*options)]
    room = int(draw.choice(totals)[0])
    size, cost = sum(
        np.array(own[at]) for own, at in zip(options, choose(options, room, 0), strict=True)
    )
    assert size == room
    assert cost == pytest.approx(min(cost for size, cost in totals if size == room))


@pytest.mark.parametrize(
    ("size", "count"),
    [("600MB", 6e8), (" 1.5 gib", 3 * 2**29), ("0.3G", 3e8), ("1234", 1234), (6e8, 6e8)],
)
def test_sizes_are_read_as_people_write_them(size, count):
    config = QuantConfig(size=size)
    assert (
        config.size == count and QuantConfig(**json.loads(json.dumps(config.to_dict()))) == config
    )


@pytest.mark.parametrize(
    "settings",
    [{"size": "big"}, {"size": "-1MB"}, {"size": 0}, {"size": "1,5GB"}, {"bits": "4"},
     {"bits": True}, {"bits": float("nan")}, {"bits": 4, "size": 9}, {"bits": 4, "format": "int4"},
     {"family": "table"}],
)  # fmt: skip
def test_bad_budgets_are_refused(settings):
    with pytest.raises(anybit.AnybitError, match=r"bits|size"):
        QuantConfig(**settings)


def test_an_unknown_family_is_refused():
    with pytest.raises(anybit.AnybitError, match="family must be 'table', 'trellis' or None"):
        QuantConfig(bits=4, family="any4")


@pytest.mark.filterwarnings("ignore:The file will be")
@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_a_budget_prefers_trellises_unless_it_is_kept_to_tables(effort):
    original, x, errors = Uneven(), torch.randn(2000, 256), {}
    for layer in original.layers:
        nn.init.normal_(layer.weight)
    for family, prefixes in [(None, ""), ("Trellis", "trellis"), ("table", ("any", "int"))]:
        config = QuantConfig(bits=4.25, family=family, effort=effort)
        model = anybit.quantize(copy.deepcopy(original), config, calibration=x.split(500))
        assert all(layer.weight.format.startswith(prefixes) for layer in model.layers)
        errors[family] = (model(x) - original(x)).square().sum()
    assert errors[None] < 0.75 * errors["table"]


@pytest.mark.filterwarnings("ignore:The file will be")
def test_a_budget_takes_a_table_where_that_is_closer():
    layer = nn.Linear(512, 64, bias=False)
    layer.weight.data = torch.randint(-1, 2, (64, 512)).float()
    assert anybit.quantize(layer, QuantConfig(bits=3.65)).weight.format == "any3"


def test_a_wide_matrix_costs_in_pieces_about_what_it_would_whole(monkeypatch):
    weight, x = torch.randn(48, 1000), torch.randn(3000, 1000) * (0.3 * torch.randn(1000)).exp()
    grids = [grid_for(Scheme(name, 32, False)) for name in ("trellis4", "int4", "int5")]
    whole = costs._losses_with_feedback(grids, weight, weight, x.T @ x, len(x)).sum(1)
    monkeypatch.setattr(costs, "_WIDEST_PIECE", 256)
    pieces = costs._losses_with_feedback(grids, weight, weight, x.T @ x, len(x)).sum(1)
    torch.testing.assert_close(pieces, whole, rtol=0.15, atol=0)


def test_settings_without_a_family_are_stored_as_the_first_release_stored_them():
    assert "family" not in QuantConfig(bits=4).to_dict()
    config = QuantConfig(bits=4, family="table")
    assert QuantConfig(**config.to_dict()) == config
