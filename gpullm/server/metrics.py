"""The server's Prometheus metrics. Those that llama-server also has carry its names, so that its dashboards work."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from gpullm.engine import Timings, Usage
from gpullm.llm import LLM

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics(Collector):
    """The counters and histograms of one server, and a collector of its engine's activity."""

    def __init__(self, llm: LLM) -> None:
        self._llm, self.registry = llm, CollectorRegistry()
        self.registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, registry=self.registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, registry=self.registry, buckets=_SECONDS)

        self.generated = counter("llamacpp:tokens_predicted", "Tokens generated.")
        self._computed = counter("llamacpp:prompt_tokens", "Prompt tokens that were computed.")
        self._cached = counter("gpullm:cached_tokens", "Prompt tokens found in the prefix cache.")
        self._prompt_seconds = counter("llamacpp:prompt_seconds", "Time spent on prompts, summed over requests.")
        self._decode_seconds = counter(
            "llamacpp:tokens_predicted_seconds", "Time spent generating, summed over requests."
        )
        self._drafted = counter("llamacpp:spec_decode_num_draft_tokens", "Tokens drafted by speculative decoding.")
        self._accepted = counter("llamacpp:spec_decode_num_accepted_tokens", "Draft tokens that were accepted.")
        self._waiting = histogram("gpullm:waiting_seconds", "How long a completion waited for its steps.")
        self._responses = counter(
            "gpullm:http_responses", "HTTP responses. Status 499 means that the client left.", "route", "status"
        )
        self._latency = histogram(
            "gpullm:http_first_byte_seconds", "Time to the first byte, which for a stream is its first token.", "route"
        )
        self._duration = histogram("gpullm:http_duration_seconds", "Time to the last byte of a response.", "route")

    def add_completion(self, usage: Usage, timings: Timings) -> None:
        """Record a finished completion."""
        self._computed.inc(usage.prompt_tokens - usage.cached_tokens)
        self._cached.inc(usage.cached_tokens)
        self._drafted.inc(usage.drafted_tokens)
        self._accepted.inc(usage.accepted_tokens)
        self._prompt_seconds.inc(timings.prompt)
        self._decode_seconds.inc(decode_seconds(timings))
        self._waiting.observe(timings.waiting)

    def add_response(self, route: str, status: int, latency: float | None, duration: float) -> None:
        """Record an HTTP response. `latency` is None if nothing was sent."""
        self._responses.labels(route, status).inc()
        self._duration.labels(route).observe(duration)
        if latency is not None:
            self._latency.labels(route).observe(latency)

    def collect(self) -> Iterator[Metric]:
        activity = self._llm.activity
        yield GaugeMetricFamily("llamacpp:requests_processing", "Requests that are running.", activity.running)
        yield GaugeMetricFamily(
            "llamacpp:requests_deferred", "Requests that wait for room in the KV cache.", activity.waiting
        )
        yield CounterMetricFamily("llamacpp:n_decode", "Steps of the model.", activity.steps)
        yield CounterMetricFamily(
            "gpullm:preemptions", "Requests that were preempted from the KV cache.", activity.preemptions
        )


def decode_seconds(timings: Timings) -> float:
    """Return the generation time that clients divide the generated tokens by."""
    return timings.drafting + timings.decode + timings.sampling
