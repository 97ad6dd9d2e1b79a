"""Code that constructs ProcessGroupGloo itself, or names Gloo in split_group."""

import pytest

from support import UNISONO, get_sorted_lines, run_command, write_script
from unisono._c10d import versions

SCRIPT = """
    from datetime import timedelta
    import torch, torch.distributed as dist, unisono.torch
    from torch.distributed.distributed_c10d import ProcessGroupGloo
    from torch.nn.parallel import DistributedDataParallel
    rank, timeout, cpu = int(os.environ["RANK"]), timedelta(seconds=100), torch.device("cpu")
    store, _, _ = next(dist.rendezvous("env://"))
    def report(name, backend):
        total = torch.tensor([rank + 1])
        backend.allreduce([total]).wait()
        is_unisono = isinstance(backend, unisono.torch.Backend)
        print_line("result", name, total.item(), is_unisono, isinstance(backend, ProcessGroupGloo))
"""


def read_results(result):
    lines = get_sorted_lines(result)
    return sorted({line.removeprefix("result ") for line in lines if line.startswith("result")})


def test_constructor_returns_unisono_where_torch_allows_it(tmp_path):
    script = write_script(
        tmp_path,
        SCRIPT
        + """
    backend = ProcessGroupGloo(dist.PrefixStore("a", store), rank, 2, timeout=timeout)
    backend._set_default_timeout(timeout)
    report("timeout", backend)

    options = dist.ProcessGroupGloo._Options()
    options._timeout, options._threads = timeout, 3
    options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    backend = dist.ProcessGroupGloo(dist.PrefixStore("b", store), rank, 2, options)
    assert (backend.options._timeout, backend.options._threads) == (timeout, 3)
    report("options", backend)

    class Subclass(ProcessGroupGloo):
        def __init__(self, prefix):
            super().__init__(dist.PrefixStore(prefix, store), rank, 2, timeout)
    assert not isinstance(backend, Subclass) and issubclass(Subclass, ProcessGroupGloo)
    report("subclass", Subclass("c"))

    dist.init_process_group("gloo")
    report("real", unisono.torch.real_gloo_group()._get_backend(cpu))
    dist.destroy_process_group()
    """,
    )
    assert read_results(run_command(UNISONO, "run", "-n", 2, script)) == [
        f"options 3 {versions.HAS_PYTHON_BACKENDS} True",
        "real 3 False True",
        "subclass 3 False True",
        f"timeout 3 {versions.HAS_PYTHON_BACKENDS} True",
    ]


@pytest.mark.parametrize("debug_level", ["OFF", "DETAIL"])
def test_ddp_trains_on_a_group_that_is_registered_as_gloo(tmp_path, debug_level):
    script = write_script(
        tmp_path,
        SCRIPT
        + """
    dist.init_process_group("gloo")
    gloo_type = dist.ProcessGroup.BackendType.GLOO
    for sets_default_first in (True, False):
        group_store = dist.PrefixStore(str(sets_default_first), store)
        group = dist.ProcessGroup(group_store, rank, 2)
        backend = ProcessGroupGloo(group_store, rank, 2, timeout=timeout)
        if sets_default_first:
            group._set_default_backend(gloo_type)
        backend._set_sequence_number_for_group()
        group._register_backend(cpu, gloo_type, backend)
        if not sets_default_first:
            group._set_default_backend(gloo_type)
        del backend
        dist.distributed_c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        dist.distributed_c10d._world.pg_map[group] = "gloo", group_store
        model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        model(torch.tensor([2.0 * rank])).backward()
        # The logger sets this after it has cast the backend to Gloo's class.
        was_cast = "gloo_num_threads" in model._get_ddp_logging_data()
        print_line("result", model.module.weight.grad.item(), was_cast)
    """,
    )
    env = {"TORCH_DISTRIBUTED_DEBUG": debug_level}
    result = run_command(UNISONO, "run", "-n", 2, script, env=env)
    assert read_results(result) == [f"1.0 {not versions.HAS_PYTHON_BACKENDS}"]


@pytest.mark.skipif(versions.VERSION < (2, 15), reason="this torch cannot split a CPU group")
def test_split_group_accepts_the_replaced_names(tmp_path):
    script = write_script(
        tmp_path,
        SCRIPT
        + """
    for world_backend in (None, "gloo", "nccl", "cpu:gloo,cuda:nccl"):
        dist.init_process_group(world_backend)
        for name in ("cpu:gloo", "gloo"):
            report(name, dist.split_group(split_ranks=[[0, 1]], backend=name)._get_backend(cpu))
        try:
            dist.split_group(split_ranks=[[0, 1]], backend="cpu:mpi")
        except ValueError:
            dist.destroy_process_group()
    """,
    )
    result = run_command(UNISONO, "run", "-n", 2, script, env={"CUDA_VISIBLE_DEVICES": ""})
    assert read_results(result) == ["cpu:gloo 3 True True", "gloo 3 True True"]
