"""Trains a classifier of handwritten digits with DistributedDataParallel.

unisono run -n 2 examples/train_ddp.py
python examples/train_ddp.py
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange

import unisono.torch
from unisono import quantized

BATCH_SIZE = 64  # Summed over all ranks.

Step = Callable[[torch.Tensor, torch.Tensor], float]


def make_trainer(group: dist.ProcessGroup | None, quantize: bool = False) -> tuple[nn.Module, Step]:
    """Returns a model, and a function that trains it on one batch and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    ddp_model = DistributedDataParallel(model, process_group=group)
    if quantize:
        ddp_model.register_comm_hook(quantized.HookState(group), quantized.hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(images: torch.Tensor, labels: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(ddp_model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, step


def time_steps(steps: list[Step], images: torch.Tensor, labels: torch.Tensor) -> list[float]:
    """Returns the median milliseconds of each step function, from interleaved runs."""
    times: list[list[float]] = [[] for _ in steps]
    for _, index, _ in itertools.product(range(8), range(len(steps)), range(25)):
        start = time.perf_counter()
        steps[index](images, labels)
        times[index].append(1e3 * (time.perf_counter() - start))
    return [statistics.median(samples) for samples in times]


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on scikit-learn's handwritten digits.")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--quantized", action="store_true", help="send gradients in 8 bits")
    options = parser.parse_args()
    epochs = options.epochs

    world = unisono.torch.init()
    rank, world_size = world.rank, world.world_size

    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    generator = torch.Generator().manual_seed(0)
    held_out, training = torch.randperm(len(labels), generator=generator).tensor_split([360])

    model, step = make_trainer(None, options.quantized)
    progress = trange(
        epochs, desc=f"Training, world of {world_size}", unit="epoch", disable=rank > 0
    )
    for _ in progress:
        order = training[torch.randperm(len(training), generator=generator)]
        for batch in order.split(BATCH_SIZE)[:-1]:
            shard = batch[rank::world_size]
            loss = step(images[shard], labels[shard])
        progress.set_postfix(loss=f"{loss:.4f}")

    with torch.no_grad():
        is_correct = model(images[held_out]).argmax(1) == labels[held_out]
    if rank == 0:
        print(f"Held-out accuracy: {is_correct.float().mean():.1%} of {len(held_out)} digits")

    shard = training[rank:BATCH_SIZE:world_size]
    if world_size == 1:
        (step_ms,) = time_steps([step], images[shard], labels[shard])
        print(f"Step time: {step_ms:.2f} ms. To compare with Gloo: unisono run -n 2 {__file__}")
    else:
        trainers = (
            make_trainer(None, options.quantized),
            make_trainer(unisono.torch.real_gloo_group()),
        )
        steps = [function for _, function in trainers]
        unisono_ms, gloo_ms = time_steps(steps, images[shard], labels[shard])
        if rank == 0:
            speedup = gloo_ms / unisono_ms
            print(f"Step time: Unisono {unisono_ms:.2f} ms, Gloo {gloo_ms:.2f} ms ({speedup:.1f}x)")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
