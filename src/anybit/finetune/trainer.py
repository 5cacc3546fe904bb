"""Steps of LoRA training, on one process or several."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from anybit.errors import InputError
from anybit.finetune.data import Sample, padded, split_by_tokens
from anybit.finetune.loss import ChunkedLoss
from anybit.finetune.ranks import Ranks
from anybit.finetune.settings import Training
from anybit.finetune.sharding import shard_frozen
from anybit.quantization.workspace import Tensors

_TOKENS_AT_ONCE = {"cpu": 1024}  # other devices take _MOST_TOKENS
_MOST_TOKENS = 8192
_WARM_UP_SHARE = 0.05
_MOMENTS = ("exp_avg", "exp_avg_sq")
# For a rank with no share of the work, which must still join the others' messages.
_IDLE = Sample(torch.zeros(2, dtype=torch.int32), torch.zeros(2, dtype=torch.bool))


class Trainer:
    def __init__(self, model: Any, training: Training, steps: int, ranks: Ranks) -> None:
        """`model` has its adapter already."""
        self.training, self.steps, self.ranks = training, steps, ranks
        self.trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.loss: nn.Module = ChunkedLoss(model)
        if training.fsdp:
            shard_frozen(self.loss, ranks.device)
        elif ranks.count > 1:
            # Every rank has read the same frozen weights, and `restore` shares the rest.
            self.loss = DistributedDataParallel(
                self.loss,
                init_sync=False,
                broadcast_buffers=False,
                # Text alone may skip some of a multimodal decoder.
                find_unused_parameters=model.config is not model.config.get_text_config(),
            )
        self.optimizer = torch.optim.AdamW(self.trained.values(), weight_decay=0)
        for each in self.trained.values():
            moments = {name: torch.zeros_like(each) for name in _MOMENTS}
            self.optimizer.state[each] = {"step": torch.zeros(()), **moments}

    def step(self, number: int, batch: Sequence[Sample]) -> float:
        """`number` counts from 0. Returns the mean loss of the batch, which all ranks share."""
        self.loss.train()
        torch.manual_seed((self.training.seed + number) % 2**63)  # so that dropout resumes alike
        tokens, total = sum(each.learned for each in batch), torch.zeros(())
        for ids, labels, is_last in self._own_share(batch):
            is_silent = isinstance(self.loss, DistributedDataParallel) and not is_last
            with self.loss.no_sync() if is_silent else nullcontext():  # type: ignore[operator]
                loss = self.loss(ids, labels)
                # DDP takes the ranks' mean.
                (loss * (1 if self.training.fsdp else self.ranks.count) / tokens).backward()
            total += loss.item()
        gradients = [each.grad for each in self.trained.values() if each.grad is not None]
        self.ranks.sum([total, *gradients] if self.training.fsdp else [total])
        size = nn.utils.clip_grad_norm_(self.trained.values(), 1.0)
        if not math.isfinite(total.item() + size.item()):
            raise InputError(f"The loss is not finite at step {number + 1}. Lower --learning-rate.")
        warm_up, decay = (number + 1) / (_WARM_UP_SHARE * self.steps), 1 - number / self.steps
        self.optimizer.param_groups[0]["lr"] = self.training.learning_rate * min(warm_up, decay)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total.item() / tokens

    @torch.no_grad()
    def mean_loss(self, samples: Sequence[Sample]) -> float:
        self.loss.eval()
        total = torch.zeros(())
        for ids, labels, _ in self._own_share(samples):
            total += self.loss(ids, labels).item()
        self.ranks.sum([total])
        if not total.isfinite():
            raise InputError("The held-out loss is not finite. Lower --learning-rate.")
        return total.item() / sum(each.learned for each in samples)

    def state(self) -> Tensors:
        """The tensors themselves, not copies."""
        state: Tensors = {}
        for name, each in self.trained.items():
            state[name] = each.detach()
            state |= {f"{kind} {name}": own for kind, own in self.optimizer.state[each].items()}
        return state

    def restore(self, stored: Tensors | None) -> None:
        """All ranks end with the first one's state, whether or not it had one stored."""
        state = self.state()
        for name, each in state.items() if stored else ():
            each.copy_(stored[name])  # type: ignore[index]
        self.ranks.copy_from_first(list(state.values()))

    def _own_share(self, samples: Sequence[Sample]) -> Iterator[tuple[Tensor, Tensor, bool]]:
        """Ids, labels and whether they are the last. Every rank gets as many."""
        ranks, ordered = self.ranks, sorted(samples, key=lambda each: len(each.ids))
        tokens = _TOKENS_AT_ONCE.get(ranks.device.type, _MOST_TOKENS)
        shares = [split_by_tokens(ordered[at :: ranks.count], tokens) for at in range(ranks.count)]
        own, count = shares[ranks.index], max(map(len, shares))
        for at in range(count):
            ids, labels = padded(own[at] if at < len(own) else [_IDLE])
            yield ids.to(ranks.device), labels.to(ranks.device), at == count - 1
