import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, Literal, Protocol, TypeAlias

from typing_extensions import Buffer, Self

from unisono.errors import Error

class _DLPack(Protocol):
    def __dlpack__(self, *args: Any, **options: Any) -> Any: ...

_Array: TypeAlias = Buffer | _DLPack
# One array that is split evenly, or one array per rank.
_Blocks: TypeAlias = _Array | Sequence[_Array]
_ScanOp: TypeAlias = Literal[
    "sum", "product", "min", "max", "min_location", "max_location", "bit_and", "bit_or", "bit_xor"
]
_Op: TypeAlias = _ScanOp | Literal["average", "premultiplied_sum"]
_ObjectOp: TypeAlias = (
    _ScanOp | Literal["average", "logical_and", "logical_or"] | Callable[[Any, Any], Any]
)

NO_RANK: Final[int]
"""As the destination or source of send_receive() or send_receive_object(), omits that half."""

class Store:
    """A key-value store for the rendezvous of ranks that have no launcher."""

    @staticmethod
    def in_memory() -> Store: ...
    @staticmethod
    def in_file(path: str | os.PathLike[str]) -> Store: ...
    @staticmethod
    def serve(host: str, port: int, secret: str) -> Store:
        """Starts a server for the lifetime of the returned object. Port 0 selects a free port."""
    @staticmethod
    def connect(host: str, port: int, secret: str, *, timeout: float | None = None) -> Store: ...
    @property
    def port(self) -> int | None: ...
    def _set(self, key: str, value: bytes, /) -> None: ...
    def _append(self, key: str, value: bytes, /) -> None: ...
    def _get(self, key: str, timeout: float, /) -> bytes | None: ...
    def _compare_set(self, key: str, expected: bytes, desired: bytes, /) -> bytes | None: ...
    def _add(self, key: str, amount: int, /) -> int: ...
    def _erase(self, key: str, /) -> bool: ...
    def _get_key_count(self) -> int: ...
    def _list_keys(self) -> list[str]: ...
    def _wait_for_key(self, key: str, timeout: float, /) -> bool: ...
    def _push_to_queue(self, key: str, value: bytes, /) -> None: ...
    def _pop_from_queue(self, key: str, timeout: float, /) -> bytes | None: ...
    def _get_queue_size(self, key: str, /) -> int: ...

class Rendezvous:
    @staticmethod
    def join(
        url: str,
        rank: int | None,
        size: int | None,
        timeout: float,
        metadata: str,
        replaces_torch: bool,
    ) -> Rendezvous: ...
    @staticmethod
    def serve_torch_clients(port: int, /) -> bool: ...
    rank: int
    size: int
    local_rank: int
    local_size: int
    launcher: str
    reason: str
    place: str
    store: Store | None
    notes: list[str]
    torch_store_url: str
    is_torch_store_trusted: bool

class Work:
    """A handle to an operation; complete if the call was blocking. Deleting it does not cancel."""

    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool:
        """Raises the operation's error, if any. Returns False if `timeout` expires first."""
    @property
    def source(self) -> int | None:
        """The source rank of a completed receive or probe."""
    @property
    def tag(self) -> int | None:
        """The tag of that message."""
    @property
    def message_bytes(self) -> int | None:
        """The size of that message."""
    def result(self) -> Any:
        """Waits, and returns the object of a receive_object(). Otherwise returns None."""

def wait_all(works: Iterable[Work | None], timeout: float | None = None) -> bool:
    """Raises the first error, if any. Returns False if `timeout` expires first."""

def wait_any(works: Iterable[Work | None], timeout: float | None = None) -> int | None:
    """Returns the lowest index of a completed Work, or None if `timeout` expires first."""

class Group:
    """Ranks that make the same collective calls in the same order. Timeouts are in seconds."""

    def __init__(
        self,
        url: str = "env://",
        *,
        rank: int | None = None,
        size: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Joins the job of the launcher that started this process. Without one, size is 1."""
    @staticmethod
    def from_store(
        store: Store, rank: int, size: int, *, timeout: float | None = None
    ) -> Group: ...
    @staticmethod
    def _from_torch_store(store: Any, rank: int, size: int, timeout: float, /) -> Group: ...
    def subgroup(self, ranks: Sequence[int], name: str = "") -> Group:
        """Only the ranks in `ranks` call this. It does not block."""
    def split(self, color: int | None, key: int = 0) -> Group | None:
        """A collective. Returns the group of the ranks with this `color`, ordered by `key`."""
    def agree(
        self,
        ok: bool,
        *,
        without: Sequence[int] = (),
        timeout: float | None = None,
        allow_minority: bool = False,
    ) -> bool:
        """Returns whether all surviving ranks passed True. Works in a failed group too."""
    def shrink(
        self,
        *,
        without: Sequence[int] = (),
        timeout: float | None = None,
        allow_minority: bool = False,
    ) -> Group:
        """Returns a group of the surviving ranks. This group becomes unusable."""
    def grow(self, store: Store, newcomers: int | None = None) -> Group:
        """Returns a group with `newcomers` callers of join() appended; by default all waiting."""
    @staticmethod
    def join(store: Store, *, timeout: float | None = None) -> Group:
        """Waits to be admitted by grow()."""
    @property
    def parent_ranks(self) -> list[int]:
        """Each rank's rank in the parent group, or -1 if grow() added it."""
    def abort(self) -> None:
        """Fails all pending and later operations, on all ranks."""
    def close(self) -> None:
        """Completes pending collectives and sends, and leaves the group."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception_info: object) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def transport(self) -> Literal["shm", "tcp", "shm+tcp", "none"]: ...
    @property
    def error(self) -> Error | None:
        """The error that failed the group, if any."""
    def route(self, rank: int) -> str: ...
    def allocate(self, size: int) -> memoryview:
        """Returns uninitialized shared memory that this host's ranks reduce from without a copy."""

    def set_timeout(self, seconds: float) -> None: ...
    def all_reduce(
        self,
        data: _Array,
        op: _Op = "sum",
        *,
        output: _Array | None = None,
        factor: float = 1.0,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work: ...
    def quantized_all_reduce(
        self,
        data: _Array,
        op: Literal["sum", "average"] = "sum",
        *,
        residual: _Array | None = None,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work:
        """Sends 8 bits per element, for slow links. `residual` holds the quantization error."""
    def reduce(
        self,
        data: _Array,
        root: int = 0,
        op: _Op = "sum",
        *,
        output: _Array | None = None,
        factor: float = 1.0,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work: ...
    def scan(
        self,
        data: _Array,
        op: _ScanOp = "sum",
        *,
        output: _Array | None = None,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work: ...
    def exclusive_scan(
        self,
        data: _Array,
        op: _ScanOp = "sum",
        *,
        output: _Array | None = None,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work:
        """Leaves the result of rank 0 unchanged."""
    def broadcast(
        self, data: _Array, root: int = 0, *, async_op: bool = False, timeout: float | None = None
    ) -> Work: ...
    def all_gather(
        self,
        input: _Array,
        output: _Blocks,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work: ...
    def gather(
        self,
        input: _Array,
        output: _Blocks | None,
        root: int = 0,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work: ...
    def scatter(
        self,
        input: _Blocks | None,
        output: _Array,
        root: int = 0,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work: ...
    def reduce_scatter(
        self,
        input: _Blocks,
        output: _Array,
        op: _Op = "sum",
        *,
        factor: float = 1.0,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work: ...
    def all_to_all(
        self,
        input: _Blocks,
        output: _Blocks,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work: ...
    def barrier(self, *, async_op: bool = False, timeout: float | None = None) -> Work: ...
    def send(
        self,
        data: _Array,
        destination: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work: ...
    def receive(
        self,
        data: _Array,
        source: int | None = None,
        tag: int | None = 0,
        *,
        allow_shorter: bool = False,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work: ...
    def send_receive(
        self,
        input: _Array | None,
        destination: int,
        output: _Array | None,
        source: int | None = None,
        send_tag: int = 0,
        receive_tag: int | None = 0,
        *,
        allow_shorter: bool = False,
        timeout: float | None = None,
    ) -> Work: ...
    def probe(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work:
        """Waits for a message without receiving it."""
    def try_probe(self, source: int | None = None, tag: int | None = None) -> Work | None: ...
    def broadcast_object(
        self, obj: object = None, root: int = 0, *, timeout: float | None = None
    ) -> Any: ...
    def scatter_object(
        self,
        objects: Iterable[object] | None = None,
        root: int = 0,
        *,
        timeout: float | None = None,
    ) -> Any: ...
    def gather_object(
        self, obj: object, root: int = 0, *, timeout: float | None = None
    ) -> list[Any] | None: ...
    def all_gather_object(self, obj: object, *, timeout: float | None = None) -> list[Any]: ...
    def all_to_all_object(
        self, objects: Iterable[object], *, timeout: float | None = None
    ) -> list[Any]: ...
    def reduce_object(
        self, obj: object, root: int = 0, op: _ObjectOp = "sum", *, timeout: float | None = None
    ) -> Any: ...
    def all_reduce_object(
        self, obj: object, op: _ObjectOp = "sum", *, timeout: float | None = None
    ) -> Any: ...
    def scan_object(
        self, obj: object, op: _ObjectOp = "sum", *, timeout: float | None = None
    ) -> Any: ...
    def exclusive_scan_object(
        self, obj: object, op: _ObjectOp = "sum", *, timeout: float | None = None
    ) -> Any: ...
    def send_object(
        self,
        obj: object,
        destination: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Work: ...
    def receive_object(
        self,
        source: int | None = None,
        tag: int | None = 0,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Returns the object or, with `async_op`, a Work whose result() it is."""
    def send_receive_object(
        self,
        obj: object,
        destination: int,
        source: int | None = None,
        send_tag: int = 0,
        receive_tag: int | None = 0,
        *,
        timeout: float | None = None,
    ) -> Any: ...

def get_usable_core_count() -> int: ...

# The rest serves the PyTorch backend.
class TensorWork:
    outputs: list[Any]
    message_bytes: int
    group: Group | None
    sequence: int
    source: int
    def is_completed(self) -> bool: ...
    def has_succeeded(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...
    def add_callback(self, callback: Callable[[], object], is_ordered: bool, /) -> None: ...

def lift_fences() -> None: ...
def get_collective_count(group: Group, /) -> int: ...
def start_in_order(
    group: Group, action: Callable[[], object], timeout: float, is_counted: bool, /
) -> TensorWork:
    """Calls `action` on a worker, after the earlier collectives and before the later ones."""

def wait_for_earlier_collectives(group: Group, /) -> None:
    """Counts as a collective."""

def create_alias(group: Group, /) -> Group:
    """Another handle of the group, with its own collective count."""

def is_behind(group: Group, /) -> bool: ...
def abort_with_cause(group: Group, kind: int, message: str, rank: int, /) -> None: ...
def export_memory(group: Group, address: int, size: int, /) -> int | None: ...
def import_memory(group: Group, rank: int, offset: int, size: int, /) -> memoryview | None: ...
def yield_thread() -> None: ...

# For each device tensor: the argument, the tensor that it is or wraps, and whether the call reads
# and writes it. Then the outputs, and the bytes of the inputs or outputs, whichever is larger.
DeviceCall: TypeAlias = tuple[list[tuple[Any, Any, bool, bool]], list[Any], int]

# Takes a Group, and the arguments of the c10d::Backend method that it implements. Returns a
# TensorWork, or None if the call is blocking. A call with a device tensor is only validated, and
# returns a DeviceCall.
_TensorOperation: TypeAlias = Callable[..., Any]
broadcast: _TensorOperation
all_reduce: _TensorOperation
all_reduce_quantized: _TensorOperation
all_reduce_coalesced: _TensorOperation
reduce: _TensorOperation
all_gather: _TensorOperation
all_gather_single: _TensorOperation
all_gather_coalesced: _TensorOperation
all_gather_single_coalesced: _TensorOperation
gather: _TensorOperation
gather_single: _TensorOperation
scatter: _TensorOperation
reduce_scatter: _TensorOperation
reduce_scatter_single: _TensorOperation
reduce_scatter_single_coalesced: _TensorOperation
all_to_all: _TensorOperation
all_to_all_single: _TensorOperation
barrier: _TensorOperation
send: _TensorOperation
receive: _TensorOperation
"""Also returns a DeviceCall for a CPU tensor of at least FIRST_PART_BYTES."""
receive_part: _TensorOperation
FIRST_PART_BYTES: int
