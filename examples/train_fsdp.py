"""Trains a small transformer with FSDP2 to continue Python's manual, a byte at a time.

    unisono run -n 2 examples/train_fsdp.py

It is written for a GPU cluster: it requests NCCL, and does not import Unisono.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

CONTEXT_LENGTH, WIDTH, LAYER_COUNT = 64, 128, 3
BATCH_SIZE = 24  # Summed over all ranks.


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT_LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(LAYER_COUNT)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        state = self.tokens(tokens) + self.positions(torch.arange(length, device=tokens.device))
        for layer in self.layers:
            state = layer(state, mask, is_causal=True)
        logits: torch.Tensor = self.head(state)
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a language model with FSDP2.")
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model, mesh = LanguageModel(), init_device_mesh(device.type, (world_size,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    text = " ".join(" ".join(topics.values()).split())
    windows = torch.tensor(list(text.encode())).unfold(0, CONTEXT_LENGTH + 1, 1)
    for step in range(steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH_SIZE,))[rank::world_size]].to(device)
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % max(steps // 10, 1) == 0:
            dist.all_reduce(loss, dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step:4}  loss {loss.item():.3f}")

    # The weights are sharded, so all ranks must run the forward pass.
    generated = list(b"The ")
    with torch.no_grad():
        for _ in range(min(steps, 200)):
            logits = model(torch.tensor([generated[-CONTEXT_LENGTH:]], device=device))[0, -1].cpu()
            generated.append(int(torch.multinomial((2 * logits).softmax(0), 1)))
    if rank == 0:
        print(ascii(bytes(generated).decode(errors="replace")))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
