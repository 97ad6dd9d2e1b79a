"""Times a call on all ranks, in batches long enough to amortize the ranks' synchronization."""

import dataclasses
import statistics
import time
from collections.abc import Callable

BATCH_SECONDS = 0.004

Call = Callable[[], object]


@dataclasses.dataclass
class Timer:
    """Construction warms up `call`, and calibrates the number of calls per batch."""

    call: Call
    reduce_max: Callable[[float], float]
    """Returns the maximum of its argument over all ranks."""
    summarize: Callable[[list[float]], float] = statistics.median
    calls_per_batch: int = 1

    def __post_init__(self) -> None:
        for _ in range(2):  # DDP rebuilds its buckets in the second step.
            self._time_batch()
        while self._time_batch() < BATCH_SECONDS:
            self.calls_per_batch *= 2

    def _time_batch(self) -> float:
        call = self.call
        self.reduce_max(0)
        start = time.perf_counter()
        for _ in range(self.calls_per_batch):
            call()
        return self.reduce_max(time.perf_counter() - start)

    def measure_us(self, seconds: float) -> float:
        times = [self._time_batch()]
        while sum(times) < seconds:
            times.append(self._time_batch())
        return 1e6 * self.summarize(times) / self.calls_per_batch
