import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anybit import AnybitError
from anybit.backends.cpu import adamw as native
from anybit.backends.torch import adamw as torch_adamw
from anybit.optim import AdamW8bit

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[
            pytest.mark.gpu,
            pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
        ],
    ),
]


def network(device="cpu", dtype=torch.float32):
    torch.manual_seed(1)
    layers = torch.nn.Linear(24, 70), torch.nn.GELU(), torch.nn.Linear(70, 10)
    return torch.nn.Sequential(*layers).to(device, dtype)


def train(model, optimizer, steps):
    """Inputs span three orders of magnitude, and so do the moments within a block."""
    like = next(model.parameters())
    teacher = torch.randn(24, 10, generator=torch.Generator().manual_seed(0))
    losses = []
    for step in steps:
        x = torch.randn(64, 24, generator=torch.Generator().manual_seed(step))
        y = model((x * torch.logspace(-2, 1, 24)).to(like))
        loss = torch.nn.functional.cross_entropy(y, (x @ teacher).argmax(1).to(like.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize("device", DEVICES)
def test_tracks_the_loss_curve_of_adamw(device):
    curves = []
    for kind in (AdamW8bit, torch.optim.AdamW):
        model = network(device)
        curves.append(train(model, kind(model.parameters(), 3e-3), range(600)).view(-1, 20).mean(1))
    assert curves[1][-1] < 0.6 * curves[1][0]
    torch.testing.assert_close(*curves, rtol=0.01, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resumes_exactly_from_a_saved_state(device, dtype):
    model = network(device, dtype)
    optimizer = AdamW8bit(model.parameters(), 3e-3, weight_decay=0.1)
    train(model, optimizer, range(5))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    other = copy.deepcopy(model)
    resumed = AdamW8bit(other.parameters())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    assert train(other, resumed, range(5, 12)).equal(train(model, optimizer, range(5, 12)))


def test_a_small_second_moment_decays_beside_a_steady_one():
    weight = torch.nn.Parameter(torch.zeros(256))
    optimizer = AdamW8bit([weight])
    for step in range(2000):
        weight.grad = torch.full((256,), float(step < 500))
        weight.grad[0] = 1
        optimizer.step()
    shares = (optimizer.state[weight]["roots"][1:] / 255) ** 4
    expected = (1 - 0.999**500) * 0.999**1500 / (1 - 0.999**2000)
    assert shares.mean().item() == pytest.approx(expected, rel=0.1)


def test_state_takes_two_bytes_a_weight():
    weight = torch.nn.Parameter(torch.randn(300, 200).T)
    optimizer, reference = AdamW8bit([weight]), torch.nn.Parameter(weight.detach().clone())
    weight.grad = reference.grad = torch.randn(200, 300)
    optimizer.step()
    torch.optim.AdamW([reference]).step()
    torch.testing.assert_close(weight, reference)
    sizes = [each.nbytes for each in optimizer.state[weight].values() if torch.is_tensor(each)]
    assert sum(sizes) < 2.04 * weight.numel()


@settings(max_examples=25)
@given(st.integers(1, 40_000), st.sampled_from([1e-12, 1, 1e6]))
def test_the_fused_kernel_matches_plain_torch(count, size):
    check_against_plain_torch(native.adamw_step, count, size, "cpu")


def check_against_plain_torch(kernel, count, size, device):
    torch.manual_seed(count)
    given = (
        torch.randn(count),
        torch.randn(count) * size,
        torch.randint(-127, 128, (count,), dtype=torch.int8),
        torch.randint(1, 256, (count,), dtype=torch.uint8),
        (torch.rand(-(-count // 256), 2) + 1) * size,
    )
    factors = torch_adamw.Factors(0.9, 0.1, 0.99, 0.01, 0.999, 1e-3, 1e-8 * size, 0.4)
    ours, theirs = ([each.to(device, copy=True) for each in given] for _ in range(2))
    kernel(*ours[:2], torch_adamw.Moments(*ours[2:]), factors)
    torch_adamw.adamw_step(*theirs[:2], torch_adamw.Moments(*theirs[2:]), factors)
    for found, wanted in zip(ours, theirs, strict=True):
        if found.is_floating_point():
            torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-6 * min(size, 1))
        else:
            misses = (found.int() - wanted.int()).abs()
            assert misses.max() <= 1 and misses.sum() <= 1 + count / 500


@pytest.mark.parametrize(
    ("setting", "name"), [({"lr": -1}, "lr"), ({"betas": (0.9, 1)}, "betas"), ({"eps": 0}, "eps")]
)
def test_a_bad_setting_is_named(setting, name):
    with pytest.raises(AnybitError, match=name):
        AdamW8bit(network().parameters(), **setting)


def test_the_state_of_another_optimizer_is_refused():
    model = network()
    other = torch.optim.AdamW(model.parameters())
    train(model, other, range(1))
    with pytest.raises(AnybitError, match="state that AdamW8bit saved"):
        AdamW8bit(model.parameters()).load_state_dict(other.state_dict())
