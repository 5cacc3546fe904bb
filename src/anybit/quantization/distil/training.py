"""The `best` effort's last stage: trains scales and tables to follow the original's predictions."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anybit.errors import InputError
from anybit.formats.spec import Parts
from anybit.progress import progress
from anybit.quantization.distil.optimizer import Optimizer
from anybit.quantization.distil.trainable import Trainable
from anybit.quantization.divergence import divergence_terms
from anybit.quantization.plan import ReadParts, Target
from anybit.quantization.rounding.table_grid import TableGrid
from anybit.quantization.statistics.float32 import Float32Run, prediction, unpadded
from anybit.quantization.statistics.gradients import GradientRun, OnGradient
from anybit.quantization.statistics.proxy_model import ProxyModel
from anybit.quantization.workspace import Tensors

_HELD_OUT = 8  # batches, or a quarter of them if that is less
_MAX_PASSES = 4
_STEPS = 200  # that further passes over a small calibration may add up to
_CHECKS = 8
_PATIENCE = 3  # checks without a gain
_STEPS_BETWEEN_SAVES = 5


class _Student(GradientRun):
    """A matrix that is not trainable stays as it was rounded."""

    def __init__(
        self, model: nn.Module, targets: Sequence[Target], read: ReadParts, proxy: ProxyModel
    ) -> None:
        # The proxy is near enough to carry gradients, and needs no transposing at each step.
        super().__init__(model, targets, self._matrix, proxy.pass_back)
        self._read = read
        self.matrices = {
            target.key: Trainable(
                target, {n: each.to(self.device) for n, each in read(target).items()}
            )
            for target in targets
            if _is_trainable(target)
        }
        self.latents = {
            f"{key}/{name}": latent
            for key, matrix in self.matrices.items()
            for name, latent in matrix.latents.items()
        }

    def on_lookup(self, target: Target) -> OnGradient:
        matrix = self.matrices.get(target.key)
        return matrix.add_lookup_gradient if matrix else lambda *_: None

    def on_product(self, target: Target, tokens: int) -> OnGradient:
        matrix = self.matrices.get(target.key)
        return matrix.add_product_gradient if matrix else lambda *_: None

    def parts(self, target: Target) -> Parts:
        matrix = self.matrices.get(target.key)
        return matrix.parts() if matrix else self._read(target)

    def repack(self) -> None:
        for matrix in self.matrices.values():
            matrix.repack()

    def _matrix(self, target: Target) -> Tensor:
        matrix = self.matrices.get(target.key)
        return matrix.weight if matrix else target.as_weight(self._read(target))


class _Training:
    def __init__(self, teacher: Float32Run, student: _Student) -> None:
        self.teacher, self.student = teacher, student
        self.optimizer = Optimizer(student.latents)
        self.steps = 0
        self.losses: list[float] = []  # held out: at the start, and at each check
        self.best = self._copy_latents()
        student.repack()

    def check(self, batches: Sequence[Any]) -> None:
        loss = sum(self._loss(batch) for batch in batches) / len(batches)
        if self.losses and loss < min(self.losses):
            self.best = self._copy_latents()
        self.losses.append(loss if math.isfinite(loss) else math.inf)

    @property
    def has_stalled(self) -> bool:
        if not 0 < min(self.losses) < math.inf:
            return True
        return len(self.losses) - 1 - self.losses.index(min(self.losses)) >= _PATIENCE

    def step(self, batch: Any, share_of_rate: float) -> None:
        output, wanted, are_logits = self._predict(batch, gradients=True)
        found, counted = output.detach(), unpadded(batch, output)
        miss = found.softmax(-1).sub_(wanted.softmax(-1)) if are_logits else found - wanted
        del wanted
        self.student.backward(output, miss.mul_(counted / counted.sum().clamp(min=1)))
        self.steps += 1
        self.optimizer.step(self.steps, share_of_rate, min(self.losses), float(counted.sum()))
        self.student.repack()

    def state(self) -> Tensors:
        state = {
            "steps": torch.tensor(self.steps),
            "losses": torch.tensor(self.losses, dtype=torch.float64),
        }
        for name, latent in self.student.latents.items():
            state |= {f"latent {name}": latent, f"best {name}": self.best[name]}
        return state | self.optimizer.state

    def restore(self, state: Tensors) -> None:
        self.steps, self.losses = int(state["steps"]), state["losses"].tolist()
        for name, latent in self.student.latents.items():
            latent.copy_(state[f"latent {name}"])
            self.best[name] = state[f"best {name}"]
        for name, moment in self.optimizer.state.items():
            moment.copy_(state[name])
        self.student.repack()

    def keep_best(self) -> None:
        for name, latent in self.student.latents.items():
            latent.copy_(self.best[name])

    def _copy_latents(self) -> Tensors:
        return {name: latent.clone() for name, latent in self.student.latents.items()}

    def _predict(self, batch: Any, gradients: bool) -> tuple[Tensor, Tensor, bool]:
        """The student's output, the teacher's, and whether they are logits."""
        with self.teacher.running():
            wanted, are_logits = prediction(self.teacher.forward(batch))
        with self.student.running(gradients):
            output, _ = prediction(self.student.forward(batch))
        if wanted is None or output is None:
            raise InputError("Effort 'best' needs a model whose forward returns a float tensor.")
        return output, wanted, are_logits

    def _loss(self, batch: Any) -> float:
        """The mean KL divergence of logits, or else half the mean squared error."""
        output, wanted, are_logits = self._predict(batch, gradients=False)
        if are_logits:
            p, q = wanted.log_softmax(-1), output.log_softmax(-1)
            losses = divergence_terms(p, q)
        else:
            losses = (output - wanted).square() / 2
        counted = unpadded(batch, output)
        return float((losses.sum(-1, keepdim=True) * counted).sum() / counted.sum().clamp(min=1))


def distil(
    model: nn.Module,
    targets: Sequence[Target],
    read: ReadParts,
    proxy: ProxyModel,
    batches: Sequence[Any],
    step_name: str,
) -> ReadParts:
    """The result reads the parts with the least held-out loss, which may be those given."""
    held_out, schedule = _schedule(batches)
    student, workspace = _Student(model, targets, read, proxy), proxy.workspace
    training = _Training(Float32Run(model, targets), student)
    if state := workspace.load(step_name):
        training.restore(state)
    total = len(schedule)
    checks = {total * count // _CHECKS for count in range(1, _CHECKS + 1)}
    with progress("Distilling", total, training.steps) as bar:
        if not training.losses:
            training.check(held_out)
        while training.steps < total and not training.has_stalled:
            warm_up, decay = (training.steps + 1) / (total / 20), 1 - training.steps / total
            training.step(schedule[training.steps], min(warm_up, decay))
            if training.steps in checks:
                training.check(held_out)
            if training.steps in checks or training.steps % _STEPS_BETWEEN_SAVES == 0:
                workspace.store(step_name, training.state())
            start, least = training.losses[0], min(training.losses)
            bar.set_postfix_str(f"held-out loss {start:.4g} to {least:.4g}", refresh=False)
            bar.update()
    training.keep_best()
    return student.parts


def is_worth_distilling(targets: Sequence[Target]) -> bool:
    """It takes as long for a few trainable matrices as for all."""
    trainable = sum(each.parameter.numel() for each in targets if _is_trainable(each))
    return 4 * trainable >= sum(each.parameter.numel() for each in targets)


def _is_trainable(target: Target) -> bool:
    """Powers of two are too coarse to train, and a trellis has too few scales to repay the time."""
    grid = target.grid
    return isinstance(grid, TableGrid) and grid.spec(target.shape).kind.scale != "exponent"


def held_out_count(batches: int) -> int:
    return min(_HELD_OUT, max(1, batches // 4))


def _schedule(batches: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The held-out batches, which are the last, and the batch for each step."""
    count = held_out_count(len(batches))
    seen, order = list(batches[:-count]), random.Random(0)
    schedule: list[Any] = []
    for _ in range(_MAX_PASSES):
        order.shuffle(seen)
        if schedule and len(schedule) + len(seen) // 2 > _STEPS:
            break
        schedule += _paired(seen)
    return list(batches[-count:]), schedule


def _paired(batches: Sequence[Any]) -> list[Any]:
    """Joins windows of text in twos, since each step also pays for repacking every weight."""
    joined, waiting = [], {}
    for batch in batches:
        is_window = isinstance(batch, dict) and batch.keys() <= {"input_ids", "use_cache"}
        ids = batch.get("input_ids") if is_window else None
        if not isinstance(ids, Tensor) or ids.dim() != 2 or len(ids) != 1:
            joined.append(batch)
        elif ids.shape not in waiting:
            waiting[ids.shape] = batch
        else:
            joined.append(
                batch | {"input_ids": torch.cat([waiting.pop(ids.shape)["input_ids"], ids])}
            )
    return [*joined, *waiting.values()]
