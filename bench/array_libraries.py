"""The calls that array_rank.py times, in Unisono and in mpi4py."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import unisono


@dataclasses.dataclass(frozen=True)
class Library:
    rank: int
    size: int
    reduce_max: Callable[[float], float]
    array_calls: Mapping[str, Callable[[Any, Any], object]]
    """Each takes an input array and an output array. Messages go to rank ^ 1."""
    object_calls: Mapping[str, Callable[[Any], Any]]


def _make_round_trip(
    rank: int, send: Callable[[Any, int], object], receive: Callable[[Any, int], object]
) -> Callable[..., Any]:
    peer = rank ^ 1

    def send_first(source: Any, result: Any = None) -> object:
        send(source, peer)
        return receive(result, peer)

    def receive_first(source: Any, result: Any = None) -> object:
        received = receive(result, peer)
        send(source, peer)
        return received

    return receive_first if rank % 2 else send_first


def load_unisono() -> Library:
    group = unisono.Group()
    rank, peer = group.rank, group.rank ^ 1

    def receive_probed(result: Any, _source: int) -> None:
        status = group.probe()
        group.receive(result, status.source, status.tag)

    def start_exchange(source: Any, result: Any) -> list[Any]:
        return [group.receive(result, peer, async_op=True), group.send(source, peer, async_op=True)]

    def wait_for_each(source: Any, result: Any) -> None:
        works = start_exchange(source, result)
        works[unisono.wait_any(works) or 0] = None
        unisono.wait_any(works)

    def split(_source: Any, _result: Any) -> None:
        part = group.split(0, -rank)
        assert part is not None
        part.close()

    array_calls: dict[str, Callable[[Any, Any], object]] = {
        "all_reduce": lambda _, data: group.all_reduce(data),
        "broadcast": lambda _, data: group.broadcast(data, 0),
        "all_gather": lambda block, buffer: group.all_gather(block, buffer),
        "reduce_scatter": lambda buffer, block: group.reduce_scatter(buffer, block),
        "all_to_all": lambda source, result: group.all_to_all(source, result),
        "reduce": lambda source, result: group.reduce(source, output=result),
        "gather": lambda block, buffer: group.gather(block, buffer),
        "scatter": lambda buffer, block: group.scatter(buffer, block),
        "scan": lambda source, result: group.scan(source, output=result),
        "exclusive_scan": lambda source, result: group.exclusive_scan(source, output=result),
        "min_location": lambda source, result: group.all_reduce(
            source, "min_location", output=result
        ),
        "round_trip": _make_round_trip(rank, group.send, group.receive),
        "probe": _make_round_trip(rank, group.send, receive_probed),
        "send_receive": lambda source, result: group.send_receive(source, peer, result, peer),
        "wait_all": lambda source, result: unisono.wait_all(start_exchange(source, result)),
        "wait_any": wait_for_each,
        "barrier": lambda _source, _result: group.barrier(),
        "split": split,
    }
    object_calls: dict[str, Callable[[Any], Any]] = {
        "broadcast": group.broadcast_object,
        "gather": group.gather_object,
        "all_gather": group.all_gather_object,
        "scatter": group.scatter_object,
        "all_to_all": group.all_to_all_object,
        "round_trip": _make_round_trip(
            rank, group.send_object, lambda _, source: group.receive_object(source)
        ),
        "send_receive": lambda value: group.send_receive_object(value, peer, peer),
        "all_reduce": group.all_reduce_object,
        "reduce": group.reduce_object,
        "scan": group.scan_object,
        "min_location": lambda value: group.all_reduce_object((value, rank), "min_location")[0],
    }
    return Library(
        rank,
        group.size,
        lambda value: group.all_reduce_object(value, "max"),
        array_calls,
        object_calls,
    )


def load_mpi4py(uses_pkl5: bool) -> Library:
    from mpi4py import MPI
    from mpi4py.util import pkl5

    world = pkl5.Intracomm(MPI.COMM_WORLD) if uses_pkl5 else MPI.COMM_WORLD
    rank, peer, status = world.rank, world.rank ^ 1, MPI.Status()

    def receive_probed(result: Any, _source: int) -> None:
        world.Probe(status=status)
        world.Recv(result, status.source, status.tag)

    def start_exchange(source: Any, result: Any) -> list[Any]:
        return [world.Irecv(result, peer), world.Isend(source, peer)]

    def wait_for_each(source: Any, result: Any) -> None:
        requests = start_exchange(source, result)
        MPI.Request.Waitany(requests)
        MPI.Request.Waitany(requests)

    array_calls: dict[str, Callable[[Any, Any], object]] = {
        "all_reduce": lambda _, data: world.Allreduce(MPI.IN_PLACE, data),
        "broadcast": lambda _, data: world.Bcast(data, 0),
        "all_gather": lambda block, buffer: world.Allgather(block, buffer),
        "reduce_scatter": lambda buffer, block: world.Reduce_scatter_block(buffer, block),
        "all_to_all": lambda source, result: world.Alltoall(source, result),
        "reduce": lambda source, result: world.Reduce(source, result),
        "gather": lambda block, buffer: world.Gather(block, buffer),
        "scatter": lambda buffer, block: world.Scatter(buffer, block),
        "scan": lambda source, result: world.Scan(source, result),
        "exclusive_scan": lambda source, result: world.Exscan(source, result),
        "min_location": lambda source, result: world.Allreduce(
            [source, MPI.FLOAT_INT], [result, MPI.FLOAT_INT], MPI.MINLOC
        ),
        "round_trip": _make_round_trip(rank, world.Send, world.Recv),
        "probe": _make_round_trip(rank, world.Send, receive_probed),
        "send_receive": lambda source, result: world.Sendrecv(source, peer, 0, result, peer),
        "wait_all": lambda source, result: MPI.Request.Waitall(start_exchange(source, result)),
        "wait_any": wait_for_each,
        "barrier": lambda _source, _result: world.Barrier(),
        "split": lambda _source, _result: world.Split(0, -rank).Free(),
    }
    object_calls: dict[str, Callable[[Any], Any]] = {
        "broadcast": world.bcast,
        "gather": world.gather,
        "all_gather": world.allgather,
        "scatter": world.scatter,
        "all_to_all": world.alltoall,
        "round_trip": _make_round_trip(
            rank, world.send, lambda _, source: world.recv(None, source)
        ),
        "send_receive": lambda value: world.sendrecv(value, peer, 0, None, peer),
        "all_reduce": world.allreduce,
        "reduce": world.reduce,
        "scan": world.scan,
        "min_location": lambda value: world.allreduce((value, rank), MPI.MINLOC)[0],
    }
    return Library(
        rank, world.size, lambda value: world.allreduce(value, MPI.MAX), array_calls, object_calls
    )
