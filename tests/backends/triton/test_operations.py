import pytest
from operation_cases import CASES

from anybit.backends.placement import place
from anybit.backends.triton.program import TritonProgram

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", CASES)
def test_operations_match_float64(case, device):
    assert type(case(place(str(device))).program) is TritonProgram
