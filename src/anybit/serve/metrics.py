"""What /metrics reports."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from anybit.engine.scheduling.scheduler import Scheduler
from anybit.serve.models.pool import Pool

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, pool: Pool) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.responses = Counter("anybit_responses", "By HTTP status.", ["status"], registry=own)
        self.completions = Counter(
            "anybit_completions", "By how they ended.", ["reason"], registry=own
        )
        self.prompt_tokens = Counter("anybit_prompt_tokens", "Of accepted requests.", registry=own)
        self.cached_tokens = Counter(
            "anybit_cached_tokens", "Prompt tokens that were reused.", registry=own
        )
        self.generated_tokens = Counter(
            "anybit_generated_tokens", "As they are made.", registry=own
        )
        self.first_token = Histogram(
            "anybit_time_to_first_token_seconds", "From acceptance.", buckets=_SECONDS, registry=own
        )
        self.duration = Histogram(
            "anybit_request_seconds",
            "From acceptance to the last token.",
            buckets=_SECONDS,
            registry=own,
        )

        def gauge(name: str, meaning: str, read: Callable[[Scheduler], int]) -> None:
            Gauge(f"anybit_{name}", meaning, registry=own).set_function(
                lambda: sum(read(each.core.scheduler) for each in pool.loaded if each.core)
            )

        gauge("waiting", "Completions in the queue.", lambda each: len(each.waiting))
        gauge("running", "Completions in a batch.", lambda each: len(each.running))
        gauge("cache_blocks", "Blocks of the KV caches.", lambda each: each.allocator.count)
        gauge("cache_blocks_used", "Those in use.", lambda each: len(each.allocator.users))
        Gauge("anybit_models_loaded", "Models in memory.", registry=own).set_function(
            lambda: len(pool.loaded)
        )
