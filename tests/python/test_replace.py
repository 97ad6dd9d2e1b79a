"""Backend replacement in scripts that request another backend."""

import sys

import pytest
import torch

from support import UNISONO, get_sorted_lines, run_command, write_script

BACKENDS_SCRIPT = """
    import torch, torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    for name in sys.argv[1:]:
        backend = None if name == "none" else name
        dist.init_process_group(backend)
        for group in (dist.group.WORLD, dist.new_group([0, 1], backend=backend)):
            model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
            model(torch.tensor([2.0 * dist.get_rank()])).backward()
            package = type(group._get_backend(torch.device("cpu"))).__module__.split(".")[0]
            print_line(name, dist.get_backend(group), package, model.module.weight.grad.item())
        dist.destroy_process_group()
"""


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="NCCL would not be replaced")
def test_backends_are_replaced_with_one_notice_each(tmp_path):
    names = ["gloo", "GLOO", "none", "nccl", "cpu:gloo,cuda:nccl", "mpi", "tcp"]
    result = run_command(UNISONO, "run", "-n", 2, write_script(tmp_path, BACKENDS_SCRIPT), *names)
    reported_names = {name: "gloo" if name.lower() == "gloo" else "unisono" for name in names}
    assert get_sorted_lines(result) == sorted(
        [f"{name} {reported_names[name]} unisono 1.0" for name in names] * 4
    )
    notices = [line for line in result.stderr.splitlines() if line.startswith("unisono")]
    assert [notice.split("'")[1] for notice in notices] == ["nccl", "mpi", "tcp"]


def test_replacement_can_be_disabled_and_enabled(tmp_path):
    script = write_script(tmp_path, BACKENDS_SCRIPT)
    result = run_command(UNISONO, "run", "--no-replace", "-n", 2, script, "gloo")
    assert set(get_sorted_lines(result)) == {"gloo gloo torch 1.0"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    result = run_command(
        *torchrun, "--local-addr=127.0.0.1", script, "gloo", env={"UNISONO_REPLACE": 1}
    )
    assert set(get_sorted_lines(result)) == {"gloo gloo unisono 1.0"}


def test_installation_alone_does_not_modify_torch(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch.distributed as dist
        handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
        print_line(dist.Backend.default_device_backend_map, dist.Backend.backend_capability["gloo"])
        print_line([handler.__module__ for handler in handlers.values()])
        print_line(hasattr(dist.distributed_c10d._new_process_group_helper, "is_unisono_wrapper"))
        print_line("unisono._core" in sys.modules)
        """,
    )
    baseline = run_command(sys.executable, script, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": 0})
    assert run_command(sys.executable, script).stdout == baseline.stdout
    invalid = run_command(sys.executable, script, env={"UNISONO_REPLACE": "perhaps"})
    assert invalid.stdout == baseline.stdout and "UNISONO_REPLACE is 'perhaps'" in invalid.stderr


def test_nccl_is_kept_only_if_every_rank_has_a_distinct_gpu(monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    from unisono._c10d import devices
    from unisono.torch import Store

    store = Store.in_memory()
    monkeypatch.setattr(devices, "check_local_nccl_support", lambda: None)
    for gpus, expected in [("abc", None), ("aba", "there are more ranks than GPUs"), ("abc", None)]:
        monkeypatch.setattr(devices, "get_gpu_uuid", gpus.__getitem__)
        with ThreadPoolExecutor(3) as pool:
            reasons = pool.map(
                lambda rank: devices.check_nccl_support(store, rank, 3, rank), range(3)
            )
            assert list(reasons) == [expected] * 3


# Each trains the same model on the same batches, with its framework's standard API.
COMMON = """
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader
    torch.manual_seed(0)
    data, model, reference = torch.randn(32, 4), torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
    reference.load_state_dict(model.state_dict())
    def make_sgd(module): return torch.optim.SGD(module.parameters(), lr=0.1)
    def train_step(module, optimizer, inputs, backward=torch.Tensor.backward):
        optimizer.zero_grad()
        backward(module(inputs).square().mean())
        optimizer.step()
    def check_weights():
        for inputs in data.split(8):
            train_step(reference, make_sgd(reference), inputs)
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
        print_line("trained on",
                   type(dist.group.WORLD._get_backend(torch.device("cpu"))).__module__)
"""
FRAMEWORKS = {
    "lightning": """
    import lightning
    class Module(lightning.LightningModule):
        def training_step(self, inputs): return self.model(inputs).square().mean()
        def configure_optimizers(self): return make_sgd(self)
    module = Module()
    module.model = model
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, barebones=True)
    sampler = torch.utils.data.DistributedSampler(data, 2, trainer.global_rank, shuffle=False)
    trainer.fit(module, DataLoader(data, 4, sampler=sampler))
    check_weights()
    """,
    "accelerate": """
    import accelerate
    accelerator = accelerate.Accelerator(cpu=True)
    ddp_model, optimizer, loader = accelerator.prepare(model, make_sgd(model), DataLoader(data, 4))
    for inputs in loader:
        train_step(ddp_model, optimizer, inputs, accelerator.backward)
    check_weights()
    """,
    "ignite": """
    import ignite.distributed as idist, ignite.engine
    def main(local_rank):
        ddp_model, optimizer = idist.auto_model(model), idist.auto_optim(make_sgd(model))
        engine = ignite.engine.Engine(lambda _, inputs: train_step(ddp_model, optimizer, inputs))
        engine.run(idist.auto_dataloader(data, batch_size=8, shuffle=False))
        check_weights()
    with idist.Parallel(backend="gloo") as launcher:
        launcher.run(main)
    """,
}


@pytest.mark.long
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_frameworks_run_unchanged(tmp_path, framework):
    script = write_script(tmp_path, COMMON + FRAMEWORKS[framework])
    result = run_command(
        UNISONO, "run", "-n", 2, script, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert result.stdout.count("trained on unisono.torch._backend") == 2
