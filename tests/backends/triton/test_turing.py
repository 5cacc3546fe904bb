"""The ways that sm_75 takes. Later NVIDIA cards can run them too, and so can the interpreter."""

import pytest
import torch
from architectures import IDS, error_of, random_model
from backends.attention_cases import CASES, check
from oracle import relative_error
from transformers import AutoModelForCausalLM

import anybit
from anybit.backends import conformance
from anybit.backends.placement import Precision, place
from anybit.backends.triton import kernels, launch
from anybit.backends.triton.matmul import dense, expansion
from anybit.backends.triton.program import TritonProgram
from anybit.formats.spec import Spec
from anybit.ir.graph import Graph
from anybit.ir.step import Capacity
from anybit.ir.values import Table

pytestmark = pytest.mark.gpu
TOLERANCES = {torch.float16: 2e-3, torch.float32: 2e-3}
TOLERANCES |= {} if launch.INTERPRETED else {torch.bfloat16: 8e-3}
# Kernels whose products Triton would not give to the matrix cores there.
SLOW = {"product", "grouped_product", "transposed_product", "many_tokens", "integer_product"}


@pytest.fixture
def turing(quick, monkeypatch):
    if launch.vendor() != "cuda":
        pytest.skip("needs NVIDIA's instructions")
    usual, product = launch.launch, dense.product

    def checked(kernel, *arguments, **settings):
        assert kernel.fn.__name__ not in SLOW
        usual(kernel, *arguments, **settings)

    def like_cublas(a, b):
        """The CPU widens both, and so takes what a GPU refuses."""
        assert a.dtype is b.dtype is not torch.bfloat16
        return product(a, b)

    monkeypatch.setattr(launch, "launch", checked)
    monkeypatch.setattr(dense, "product", like_cublas)
    monkeypatch.setattr(launch, "nvidia_architecture", lambda device: 75)
    monkeypatch.setattr(expansion, "_ROWS", 128 if launch.INTERPRETED else expansion._ROWS)
    return quick


def sample_of(format, device):
    return conformance._Sample(kernels, Spec(format, 32, False, 13, 96), device)


@pytest.mark.parametrize("tokens", [1, 11, 33])
@pytest.mark.parametrize("format", ["any4", "trellis4"])
def test_products_and_gradients_keep_each_tokens_range(format, tokens, turing):
    sample = sample_of(format, turing)
    spec, packed = sample.spec, sample.packed()
    for dtype, tolerance in TOLERANCES.items():
        widest = 0 if dtype is torch.float16 else 25
        sizes = torch.logspace(widest, -widest, tokens, dtype=torch.float64)[:, None]
        x, y = ((torch.randn(tokens, width) * sizes).to(dtype) for width in spec.shape[::-1])
        found = kernels.linear(spec, packed, x.to(turing), None, False)
        assert found.dtype is dtype
        assert relative_error(found.cpu() / sizes, x.double() @ sample.matrix.T / sizes) < tolerance
        found = kernels.linear_transposed(spec, packed, y.to(turing), False)
        assert found.dtype is dtype
        assert relative_error(found.cpu() / sizes, y.double() @ sample.matrix / sizes) < tolerance


@pytest.mark.parametrize("format", ["int6", "trellis3"])
def test_biases_exact_inputs_and_empty_batches(format, turing):
    sample = sample_of(format, turing)
    for exact in (True, False):
        sample.linear("float32", (2, 2), exact)
        sample.linear("float32", (0,), exact)
    sample.transposed("float32", 3)


def test_an_infinite_gradient_stays_in_its_token_and_shows(turing):
    sample, y = sample_of("any4", turing), torch.ones(3, 13, device=turing)
    y[0, 5], y[2] = torch.inf, 0
    x = kernels.linear_transposed(sample.spec, sample.packed(), y, False)
    assert x[0].isnan().all() and x[1].isfinite().all() and not x[2].any()


def test_experts_are_multiplied_one_by_one(turing):
    sample, x = sample_of("any4", turing), torch.randn(5, 96)
    matrices = [sample.spec] * 3, [sample.packed()] * 3
    found = kernels.linear_grouped(*matrices, x.to(turing), [1, 0, 4], False)
    assert relative_error(found.cpu(), x.double() @ sample.matrix.T) < 2e-3


@pytest.mark.parametrize(("size", "dtype"), [(1, "float16"), (1e6, "bfloat16"), (1e-6, "bfloat16")])
def test_a_bf16_matrix_is_held_in_fp16_only_if_it_fits(size, dtype, turing):
    weight = (torch.randn(8, 64) * size).bfloat16()
    held = TritonProgram.dense_matrix(weight, turing).data
    assert held.dtype is getattr(torch, dtype) and relative_error(held.cpu(), weight) < 1e-6


@pytest.mark.parametrize(
    ("size", "dtype"), [(1, "float32"), (1, "float16"), (1, "bfloat16"), (1e-6, "bfloat16")]
)
def test_the_engine_multiplies_by_float_matrices_of_every_dtype(size, dtype, turing):
    g, placement = Graph(), place(str(turing))
    x, weight = torch.randn(3, 64), (torch.randn(8, 64) * size).to(getattr(torch, dtype))
    table, matrix = (TritonProgram.dense_matrix(each, turing) for each in (x, weight))
    g.select_outputs(g.linear(g.embed(Table(table)), matrix))
    program = placement.capture(g, Capacity(4, 4, 16, 1), Precision("auto", exact=False))
    assert type(program) is TritonProgram
    found = torch.tensor(program.run([([0, 1, 2], 0, [0], 2)]))
    assert relative_error(found, x[1:].double() @ weight.double().T) < 2e-3


@pytest.mark.parametrize("name", CASES)
def test_the_engines_attention_matches_float64(name, turing):
    check(CASES[name], None)


def test_the_engine_runs_a_bf16_model_in_captured_steps(turing, recorder, tmp_path, use_backend):
    use_backend("reference")
    config = anybit.QuantConfig(effort="fast", activations="float", skip=["lm_head", "q_proj"])
    anybit.quantize(random_model("llama", 1).bfloat16(), config).save_pretrained(tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    wanted = theirs(torch.tensor([IDS[:6]]))

    def model(ids):
        return type(wanted)(logits=wanted.logits[:, : ids.shape[1]])

    model.config = theirs.config
    use_backend("triton")
    assert error_of(tmp_path, model, IDS[:6], (5,), activations="int8") < 0.01
