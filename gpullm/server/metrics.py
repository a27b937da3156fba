"""The server's Prometheus metrics. Those that llama-server also has carry its names, so that its dashboards work."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from gpullm.engine import Timings, Usage
from gpullm.llm import LLM

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics(Collector):
    """The counters and histograms of one server, and a collector of its engines' activity. All sum over its models."""

    def __init__(self, loaded: Callable[[], Mapping[str, LLM]]) -> None:
        self._loaded, self.registry = loaded, CollectorRegistry()
        self._earlier_steps = self._earlier_preemptions = 0  # of the models that have been unloaded
        self._earlier_expert_hits = self._earlier_expert_misses = 0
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
        self._loads = counter("gpullm:model_loads", "How often each model has been loaded.", "model")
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

    def add_load(self, name: str) -> None:
        """Record that a model has been loaded."""
        self._loads.labels(name).inc()

    def add_unload(self, llm: LLM) -> None:
        """Keep the counts of a model that is about to be unloaded, since a counter must never fall."""
        self._earlier_steps += llm.activity.steps
        self._earlier_preemptions += llm.activity.preemptions
        self._earlier_expert_hits += llm.activity.expert_hits
        self._earlier_expert_misses += llm.activity.expert_misses

    def collect(self) -> Iterator[Metric]:
        loaded = self._loaded()
        activities = [llm.activity for llm in loaded.values()]
        running, waiting = sum(one.running for one in activities), sum(one.waiting for one in activities)
        steps = self._earlier_steps + sum(one.steps for one in activities)
        preemptions = self._earlier_preemptions + sum(one.preemptions for one in activities)
        yield GaugeMetricFamily("llamacpp:requests_processing", "Requests that are running.", running)
        yield GaugeMetricFamily("llamacpp:requests_deferred", "Requests that wait for room in the KV cache.", waiting)
        yield CounterMetricFamily("llamacpp:n_decode", "Steps of the models.", steps)
        yield CounterMetricFamily("gpullm:preemptions", "Requests that were preempted from the KV cache.", preemptions)
        hits = self._earlier_expert_hits + sum(one.expert_hits for one in activities)
        misses = self._earlier_expert_misses + sum(one.expert_misses for one in activities)
        yield CounterMetricFamily("gpullm:expert_cache_hits", "Experts that a token found in a GPU's cache.", hits)
        yield CounterMetricFamily("gpullm:expert_cache_misses", "Experts that the CPU computed instead.", misses)
        memory = GaugeMetricFamily(
            "gpullm:model_bytes", "Memory that a loaded model has set aside.", labels=("model", "device", "rank")
        )
        for name, llm in loaded.items():
            for share in llm.placement:
                memory.add_metric((name, share.device, str(share.rank)), share.total_bytes)
        yield memory


def decode_seconds(timings: Timings) -> float:
    """Return the generation time that clients divide the generated tokens by."""
    return timings.drafting + timings.decode + timings.sampling
