"""The engine's scheduler, with prefixes and chunks that suit Transformers' caches."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from anybit.engine.config import EngineConfig
from anybit.engine.scheduling.blocks import BlockAllocator, IdleAllowance
from anybit.engine.scheduling.pace import Pace
from anybit.engine.scheduling.scheduler import Scheduler, Work
from anybit.engine.scheduling.sequence import Sequence
from anybit.errors import InputError
from anybit.integrations.transformers.eager.program import EagerProgram
from anybit.integrations.transformers.eager.session import Session
from anybit.ir.step import PAGE_TOKENS

_LEAST_TOKENS = 32  # of a chunk, since each pass copies the whole cache


class EagerScheduler(Scheduler):
    """Running requests have the first claim on `budget` bytes. Their snapshots come next, and
    then the caches of finished requests."""

    def __init__(self, program: EagerProgram, config: EngineConfig, budget: int) -> None:
        self.config, pages = _fit_limits(program, config, budget)  # with its limits filled in
        super().__init__(
            BlockAllocator(pages, idle_limit=0),
            PAGE_TOKENS,
            self.config.max_batch_size,
            config.max_num_tokens,
            reuses_prefixes=False,
            pace=Pace(program.traits.workload, least_tokens=_LEAST_TOKENS),
        )
        self._program, self._budget = program, budget
        is_on_cpu = program.modules[0].device.type == "cpu"
        self._allowance = IdleAllowance() if is_on_cpu and not config.kv_cache_bytes else None
        self._prompt_lengths: dict[Sequence, int] = {}
        self._sessions: dict[Sequence, Session] = {}

    def clear(self) -> None:
        super().clear()
        self._prompt_lengths, self._sessions, self._program.sessions = {}, {}, {}
        self._program.prefixes.clear()

    def add(self, sequence: Sequence) -> None:
        super().add(sequence)
        self._prompt_lengths[sequence] = len(sequence.tokens)

    def remove(self, sequence: Sequence) -> None:
        super().remove(sequence)
        del self._prompt_lengths[sequence]
        session = self._sessions.pop(sequence, None)
        if session and (prefix := session.as_prefix(sequence.tokens)):
            self._program.prefixes.add(prefix)
            self._keep_to_budget()

    def distrust(self, blocks: Collection[int]) -> None:
        """Running requests share no memory that changes."""
        self._program.prefixes.clear()

    def schedule(
        self, wanted_guesses: Callable[[Sequence], int] = lambda sequence: 0
    ) -> list[Work]:
        batch = super().schedule()
        self._program.sessions = {
            work.sequence.blocks[0]: self._sessions[work.sequence] for work in batch
        }
        self._keep_to_budget()
        return batch

    def _start(self, sequence: Sequence, found: list[int], matched: int) -> None:
        super()._start(sequence, found, matched)
        prompt = sequence.tokens[: self._prompt_lengths[sequence]]
        session = self._program.start(prompt, sequence.adapter, sequence.images, sequence.unscored)
        self._sessions[sequence], sequence.computed = session, session.computed

    def _preempt(self, sequence: Sequence) -> None:
        super()._preempt(sequence)
        del self._sessions[sequence]

    def _cached(self, sequence: Sequence) -> int:
        kind = sequence.adapter, len(sequence.tokens) > self._program.traits.short_context
        start = np.array(sequence.tokens[: sequence.reusable], np.int64)
        return self._program.prefixes.find(kind, start).reach

    def _cut(self, sequence: Sequence, count: int, most: int) -> int:
        if (session := self._sessions[sequence]).is_decoding:
            return min(count, most)
        return session.chunk_length(self.max_num_tokens, count)

    def _keep_to_budget(self) -> None:
        traits = self._program.traits
        room = self._budget - sum(
            traits.sequence_bytes + len(each.tokens) * traits.token_bytes for each in self.running
        )
        for session in self._sessions.values():
            snapshots = session.snapshots
            while snapshots and sum(each.size for each in snapshots.values()) > room:
                del snapshots[min(snapshots)]
            room -= sum(each.size for each in snapshots.values())
        prefixes = self._program.prefixes
        prefixes.trim(room, self._allowance.limit(prefixes.size) if self._allowance else room)


def _fit_limits(
    program: EagerProgram, config: EngineConfig, budget: int
) -> tuple[EngineConfig, int]:
    """Recurrent states take half of the budget at most, which may limit the batch."""
    traits = program.traits
    for name in ("max_seq_len", "max_input_len"):
        if (getattr(config, name) or 0) > traits.context:
            raise InputError(
                f"{name} is {getattr(config, name):,}, past the model's context of "
                f"{traits.context:,}."
            )
    batch = max(1, min(config.max_batch_size, budget // max(1, 2 * traits.sequence_bytes)))
    length = config.max_seq_len or traits.context
    pages = batch * -(-length // PAGE_TOKENS)
    spare, page = budget - batch * traits.sequence_bytes, traits.token_bytes * PAGE_TOKENS
    if page or spare < 0:
        pages = min(pages, spare // max(1, page))
    needed = max(2, config.max_seq_len or config.max_input_len or 0)
    if needed > pages * PAGE_TOKENS:
        size = traits.sequence_bytes + -(-needed // PAGE_TOKENS) * page
        raise InputError(
            f"A sequence of {needed:,} tokens needs {size:,} bytes of cache. Raise kv_cache_bytes, "
            "or lower max_seq_len."
        )
    if (length := min(length, pages * PAGE_TOKENS)) < 2:
        raise InputError("max_seq_len must be at least 2: one token in, and one out.")
    longest = min(config.max_input_len or length, length - 1)
    return replace(config, max_seq_len=length, max_input_len=longest, max_batch_size=batch), pages
