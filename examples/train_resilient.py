"""Trains with DistributedDataParallel while ranks are killed, and checks the weights at the end.

unisono run -n 4 --min-ranks 2 examples/train_resilient.py
"""

import argparse
import copy
import os
import signal

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import unisono.torch

BATCH_SIZE = 60  # Summed over all surviving ranks.


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains while ranks are killed.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--kill", type=int, nargs="*", default=[0], help="the ranks to kill")
    options = parser.parse_args()

    initial_rank = unisono.torch.init().rank
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16), torch.tensor(digits)
    torch.manual_seed(0)
    batches = torch.randint(len(labels), (options.steps, BATCH_SIZE))
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10)).double()
    reference = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def compute_loss(network: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(network(images[batch]), labels[batch], reduction="sum")

    def kill_at_step(_gradient: torch.Tensor) -> None:
        kill_number = 1 + options.kill.index(initial_rank)
        if step == kill_number * options.steps // (1 + len(options.kill)):
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    if initial_rank in options.kill:
        next(model.parameters()).register_hook(kill_at_step)  # During a backward pass.

    step, ddp_model = 0, None
    while step < options.steps:
        with unisono.torch.Attempt() as attempt:
            ddp_model = ddp_model or DistributedDataParallel(model)
            rank, world_size = dist.get_rank(), dist.get_world_size()
            optimizer.zero_grad()
            loss = compute_loss(ddp_model, batches[step, rank::world_size])
            (loss * world_size / BATCH_SIZE).backward()
        if attempt.completed:
            optimizer.step()
            step += 1
        else:
            ddp_model = None  # It belongs to the old group.

    # Training one process on the complete batches must give the same weights.
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        (compute_loss(reference, batch) / BATCH_SIZE).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    print(f"Rank {initial_rank}, now {dist.get_rank()} of {dist.get_world_size()}: weights match")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
