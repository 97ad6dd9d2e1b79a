"""Rank 0 of the mixed job. The other ranks run the C++ test scenario `mixed_with_pytorch`."""

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

# In the order of the C++ enumerations.
KINDS = "end all_reduce reduce broadcast all_gather gather scatter reduce_scatter all_to_all"
TYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
DTYPES = [getattr(torch, name) for name in TYPES.split()]
OPS = [
    getattr(ReduceOp, name)
    for name in ["SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"]
]


def receive_tensor(count, dtype):
    tensor = torch.empty(count, dtype=dtype)
    dist.recv(tensor, 1)
    return tensor


def receive_blocks(dtype):
    sizes = receive_tensor(dist.get_world_size(), torch.int64).tolist()
    return [receive_tensor(size // dtype.itemsize, dtype) for size in sizes if size >= 0]


def view_as_bytes(tensor):
    return tensor.view(torch.uint8) if tensor.numel() else torch.empty(0, dtype=torch.uint8)


def run_collective(kind, op, root, inputs, outputs):
    if kind in ("all_reduce", "reduce", "broadcast") and inputs and outputs:
        view_as_bytes(outputs[0]).copy_(view_as_bytes(inputs[0]))
    {
        "all_reduce": lambda: dist.all_reduce(outputs[0], op),
        "reduce": lambda: dist.reduce((outputs or inputs)[0], root, op),
        "broadcast": lambda: dist.broadcast(outputs[0], root),
        "all_gather": lambda: dist.all_gather(outputs, inputs[0]),
        "gather": lambda: dist.gather(inputs[0], outputs or None, root),
        "scatter": lambda: dist.scatter(outputs[0], inputs or None, root),
        "reduce_scatter": lambda: dist.reduce_scatter(outputs[0], inputs, op),
        "all_to_all": lambda: dist.all_to_all(outputs, inputs),
    }[kind]()


def run_received_commands():
    call_count = 0
    while (command := receive_tensor(5, torch.float64).tolist())[0] != 0:
        kind, dtype = KINDS.split()[int(command[0])], DTYPES[int(command[1])]
        op = [*OPS, dist._make_nccl_premul_sum(command[3])][int(command[2])]
        inputs, expected = receive_blocks(dtype), receive_blocks(dtype)
        outputs = [torch.zeros_like(block) for block in expected]
        run_collective(kind, op, int(command[4]), inputs, outputs)
        for output, block in zip(outputs, expected, strict=True):
            assert torch.equal(view_as_bytes(output), view_as_bytes(block)), (kind, dtype, command)
        call_count += 1
    return call_count


def check_reductions_of_random_bits():
    torch.manual_seed(0)
    for dtype in DTYPES:
        ops = [*OPS[:5], dist._make_nccl_premul_sum(0.3)] if dtype.is_floating_point else OPS
        for op in [OPS[0], *OPS[2:]] if dtype == torch.bool else ops:
            byte_limit = 2 if dtype == torch.bool else 256
            data = torch.randint(byte_limit, (999 * dtype.itemsize,), dtype=torch.uint8)
            dist.all_reduce(data.view(dtype), op)
            gathered = [torch.empty_like(data) for _ in range(dist.get_world_size())]
            dist.all_gather(gathered, data)
            assert all(torch.equal(data, remote) for remote in gathered), (dtype, op)


if __name__ == "__main__":
    dist.init_process_group("unisono")
    transport = dist.group.WORLD._get_backend(torch.device("cpu")).transport
    print(f"{run_received_commands()} calls over {transport}")
    check_reductions_of_random_bits()
    dist.destroy_process_group()
