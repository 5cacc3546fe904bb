"""Traced graphs, and LongRoPE, on Triton's kernels."""

import pytest
from every_feature import FAMILIES, check_family

from anybit.backends.triton import launch
from anybit.backends.triton.program import TritonProgram

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("recorder")]

# The others have no operation that these lack.
DISTINCT = ["qwen3_5_moe_text", "gemma4", "gpt_oss", "ministral3", "phi3", "deepseek_v3"]
DISTINCT += ["lfm2", "granitemoehybrid"]


@pytest.mark.parametrize("kind", DISTINCT if launch.INTERPRETED else FAMILIES)
def test_batches_adapters_preemption_and_prefixes_match_transformers(kind, device, tmp_path):
    program = check_family(kind, tmp_path).core.program
    for each in getattr(program, "_programs", [program]):
        assert type(each) is TritonProgram and (each._replays or each._adapted_replays)
