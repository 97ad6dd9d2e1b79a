"""The pickler of the extension module's operations on objects."""

import pickle
import types
from collections.abc import Callable
from typing import Any

_MAX_REUSE_BYTES = 2048  # A pickler's memo never shrinks, and clearing a large one is slow.


def make_dump_function(reducer: Callable[[Any], Any]) -> Callable[[object], list[Any]]:
    """The result returns a pickle, followed by its out-of-band buffers.

    `reducer` is the pickler's reducer_override(). Picklers are reused, because constructing one
    takes longer than pickling a small object.
    """

    class Pickler(pickle.Pickler):
        reducer_override = staticmethod(reducer)

    idle_picklers: list[tuple[Pickler, list[Any], list[Any]]] = []

    def dump_object(obj: object) -> list[Any]:
        try:
            pickler, frames, buffers = state = idle_picklers.pop()
        except IndexError:
            frames, buffers = [], []
            file = types.SimpleNamespace(write=frames.append)
            pickler = Pickler(file, 5, buffer_callback=buffers.append)
            state = pickler, frames, buffers
        pickler.dump(obj)
        stream = b"".join(frames)
        segments = [stream, *buffers]
        if len(stream) <= _MAX_REUSE_BYTES:
            pickler.clear_memo()
            frames.clear()
            buffers.clear()
            idle_picklers.append(state)
        return segments

    return dump_object
