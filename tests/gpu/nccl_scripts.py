"""Training as it is written for NCCL and one GPU per rank, for ``unisono run --share-gpus``."""

import importlib.util
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn

LOCAL_RANK, WORLD_SIZE = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
SAMPLES = [{"x": torch.full((4,), index / 8)} for index in range(16)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        nn.init.ones_(self.layer.weight)

    def forward(self, x):
        assert x.is_cuda
        return {"loss": self.layer(x).square().mean()}


def train_with_ddp():
    model = Model().to(LOCAL_RANK)
    ddp_model = nn.parallel.DistributedDataParallel(model, device_ids=[LOCAL_RANK])
    ddp_model(SAMPLES[dist.get_rank()]["x"].cuda(LOCAL_RANK))["loss"].backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    dist.barrier(device_ids=[LOCAL_RANK])
    return model


def train_with_transformers():
    import transformers

    model = Model()
    with tempfile.TemporaryDirectory() as directory:
        arguments = transformers.TrainingArguments(
            directory, max_steps=2, report_to=[], save_strategy="no", disable_tqdm=True
        )
        transformers.Trainer(model, arguments, train_dataset=SAMPLES).train()
    return model


def train_with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    trainer = lightning.Trainer(accelerator="gpu", devices=WORLD_SIZE, max_steps=2, barebones=True)
    trainer.fit(module, torch.utils.data.DataLoader(SAMPLES))
    return module.model


def main():
    torch.cuda.set_device(LOCAL_RANK)
    dist.init_process_group("nccl", device_id=torch.device("cuda", LOCAL_RANK))
    for package, train in (
        ("torch", train_with_ddp),
        ("transformers", train_with_transformers),
        ("lightning", train_with_lightning),
    ):
        outcome = "skipped, since it is not installed:"
        if importlib.util.find_spec(package):
            weight = train().layer.weight.detach().to(f"cuda:{LOCAL_RANK}")
            weights = [torch.empty_like(weight) for _ in range(WORLD_SIZE)]
            dist.all_gather(weights, weight)
            assert all(torch.equal(other, weight) for other in weights) and (weight != 1).any()
            outcome = "passed"
        if dist.get_rank() == 0:
            print(outcome, package, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
