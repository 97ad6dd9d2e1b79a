"""Events for torch's profiler, such as "unisono:all_reduce"."""

import threading
from collections.abc import Sequence
from typing import Any

import torch


class ProfilerEvent:
    """An asynchronous event, which starts on construction."""

    def __init__(self, title: str, inputs: Sequence[torch.Tensor]) -> None:
        record = torch.autograd._record_function_with_args_enter(title, *inputs)
        self._trigger: Any = torch._C.Future([])
        # This carries the profiler's thread-local state to the thread that ends the event.
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, self._trigger)
        self._lock = threading.Lock()

    def end(self) -> None:
        """Idempotent. The profiler calls an event asynchronous if it ends on another thread."""
        with self._lock:
            if not self._trigger.done():
                thread = threading.Thread(target=self._trigger.set_result, args=(None,))
                thread.start()
                thread.join()
