"""A small Llama that decodes one token after a fixed context."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import parallel

HEAD_WIDTH, CONTEXT_LENGTH, LAYER_COUNT, VOCABULARY_SIZE = 32, 64, 4, 1000


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.cache = nn.Buffer(torch.randn(2, width // HEAD_WIDTH, CONTEXT_LENGTH, HEAD_WIDTH))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normalized = self.attention_norm(hidden)
        query = self.query(normalized).view(-1, 1, HEAD_WIDTH)
        keys, values = self.cache[:, : len(query)]  # This rank's heads.
        keys[:, -1] = self.key(normalized).view(-1, HEAD_WIDTH)
        values[:, -1] = self.value(normalized).view(-1, HEAD_WIDTH)
        attended = nn.functional.scaled_dot_product_attention(query, keys, values)
        hidden = hidden + self.output(attended.view(1, -1))
        normalized = self.mlp_norm(hidden)
        gated = nn.functional.silu(self.gate(normalized)) * self.up(normalized)
        return torch.add(hidden, self.down(gated))


class Llama(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(LAYER_COUNT)))
        self.head = nn.Linear(width, VOCABULARY_SIZE, bias=False)

    def parallelize(self, mesh: DeviceMesh) -> None:
        plan: dict[str, parallel.ParallelStyle] = {
            name: parallel.ColwiseParallel() for name in ("query", "key", "value", "gate", "up")
        }
        plan |= {name: parallel.RowwiseParallel() for name in ("output", "down")}
        for block in self.blocks:
            parallel.parallelize_module(block, mesh, plan)

    def forward(self, token: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.blocks(self.embedding(token)))
        return logits.argmax(-1)
