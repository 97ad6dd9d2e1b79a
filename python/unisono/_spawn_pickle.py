"""Pickles the function, arguments and results of spawn(), by value where a name is not enough."""

import io
import marshal
import pickle
import types
from typing import Any

# A rank cannot display widgets, so these progress bars become text.
_TEXT_PROGRESS_BARS = {"tqdm_notebook": "tqdm", "tnrange": "trange"}


class _MainRejectingPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, (type, types.FunctionType)) and value.__module__ == "__main__":
            raise pickle.PicklingError(f"{value.__qualname__} is not in an importable module")
        return NotImplemented


class _RankUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "tqdm.notebook" and name in _TEXT_PROGRESS_BARS:
            module, name = "tqdm", _TEXT_PROGRESS_BARS[name]
        return super().find_class(module, name)


def serialize_value(value: object, is_main_shared: bool = True) -> bytes:
    """`is_main_shared` is whether the reader's `__main__` has the same definitions."""
    stream = io.BytesIO()
    try:
        (pickle.Pickler if is_main_shared else _MainRejectingPickler)(stream).dump(value)
        return stream.getvalue()
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        try:
            import cloudpickle
        except ImportError:
            raise pickle.PicklingError(
                f"{error}. For a closure, or a definition in a notebook, spawn() needs cloudpickle:"
                " pip install cloudpickle"
            ) from error

    class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
        # cloudpickle would replace the file name, by which a traceback finds the source.
        def reducer_override(self, item: object) -> Any:
            if isinstance(item, types.CodeType):
                return marshal.loads, (marshal.dumps(item),)
            return super().reducer_override(item)

    ValuePickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def deserialize_in_rank(data: bytes) -> Any:
    return _RankUnpickler(io.BytesIO(data)).load()
