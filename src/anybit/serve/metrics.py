"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from anybit.engine.core import Core

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, core: Core) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.responses = Counter("anybit_responses", "By HTTP status.", ["status"], registry=own)
        self.completions = Counter(
            "anybit_completions", "By how they ended.", ["reason"], registry=own
        )
        self.prompt_tokens = Counter("anybit_prompt_tokens", "Of accepted requests.", registry=own)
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
        scheduler = core.scheduler
        readings = {
            "waiting": ("Completions in the queue.", lambda: len(scheduler.waiting)),
            "running": ("Completions in the batch.", lambda: len(scheduler.running)),
            "cache_blocks": ("Blocks of the KV cache.", lambda: scheduler.allocator.count),
            "cache_blocks_used": (
                "Those that completions hold.",
                lambda: len(scheduler.allocator.users),
            ),
        }
        for name, (meaning, read) in readings.items():
            Gauge(f"anybit_{name}", meaning, registry=own).set_function(read)
