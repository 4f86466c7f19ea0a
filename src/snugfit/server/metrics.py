"""What `/metrics` reports, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from snugfit.backends.survey import measured_peaks
from snugfit.engine.request import Reply
from snugfit.spec.plan import Plan

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        own = self._registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self._requests = Counter("snugfit_requests", "Requests for completions.", ["status"], registry=own)
        self._running = Gauge("snugfit_running_sequences", "Answers that have a slot.", registry=own)
        self._waiting = Gauge("snugfit_waiting_requests", "Requests that wait for a slot.", registry=own)
        self._prompt = Counter("snugfit_prompt_tokens", "Of finished answers' prompts.", registry=own)
        self._cached = Counter("snugfit_cached_tokens", "Of those, what the prefix cache had.", registry=own)
        self._generated = Counter("snugfit_generated_tokens", "Of all answers.", registry=own)
        self._first = Histogram("snugfit_first_token_seconds", "From joining the queue.", buckets=SECONDS, registry=own)
        self._memory = Gauge(
            "snugfit_memory_bytes", "Limit, planned and measured peak.", ["device", "kind"], registry=own
        )

    def observe_request(self, status: int) -> None:
        self._requests.labels(status).inc()

    def observe_queue(self, running: int, waiting: int) -> None:
        self._running.set(running)
        self._waiting.set(waiting)

    def observe_tokens(self, count: int, first_after: float | None) -> None:
        self._generated.inc(count)
        if first_after is not None:
            self._first.observe(first_after)

    def observe_reply(self, reply: Reply) -> None:
        self._prompt.inc(reply.prompt_tokens)
        self._cached.inc(reply.cached_tokens)

    def text(self, plan: Plan) -> bytes:
        """Peaks are measured only with one rank: asking the others would interrupt their step."""
        for device in plan.devices:
            self._memory.labels(device.name, "limit").set(device.limit_bytes)
            self._memory.labels(device.name, "planned").set(device.peak_bytes)
        for name, peak in ({} if plan.shares else measured_peaks(plan.accelerator_peaks)).items():
            self._memory.labels(name, "peak").set(peak)
        return generate_latest(self._registry)
