"""The part of ``unisono doctor`` that needs Python. Writes JSON to the path in argv[1]."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any


def _check_devices(names: list[str], problems: list[dict[str, str]]) -> list[dict[str, Any]]:
    from unisono import _doctor_devices, spawn

    try:
        reports = spawn(_doctor_devices.check_devices, 2, (names,))[0]
    except Exception as error:
        reports = [{"device": ", ".join(names), "passed": False, "error": str(error)}]
    for report in reports:
        report["summary"] = _doctor_devices.summarize_report(report)
        if not report["passed"]:
            fix = "check the driver and the free memory, or set UNISONO_DEVICE_PATH=staged"
            problems.append({"problem": f"{report['device']}: {report['error']}", "fix": fix})
    return reports


def collect_report() -> dict[str, Any]:
    info: dict[str, Any] = {"python": sys.executable}
    problems: list[dict[str, str]] = []
    report = {"torch": info, "problems": problems}
    if importlib.util.find_spec("torch") is None:
        info["summary"] = "not installed; only the PyTorch backend needs it"
        return report
    try:
        import torch
        import torch.distributed as dist
    except ImportError as error:
        info["summary"] = f"not usable from {sys.executable}"
        problems.append({"problem": f"cannot import torch: {error}", "fix": "pip install torch"})
        return report

    info["summary"] = info["version"] = str(torch.__version__)
    from unisono._c10d import versions

    if problem := versions.check_torch():
        problems.append({"problem": problem, "fix": "pip install --upgrade torch"})
        return report

    backends = {
        name: bool(getattr(dist, f"is_{name}_available")()) for name in ("gloo", "nccl", "mpi")
    }
    info["backends"] = backends
    try:
        import unisono.torch  # noqa: F401
        from unisono._c10d import devices
    except ImportError as error:
        backends["unisono"] = False
        fix = "pip install --force-reinstall unisono"
        problems.append({"problem": f"cannot load the backend: {error}", "fix": fix})
        return report

    backends["unisono"] = True
    device = devices.get_device(0)
    info["device"] = str(device)
    info["chosen"] = devices.get_backend_name(use_nccl=not devices.check_local_nccl_support())
    available_names = ", ".join(name for name, available in backends.items() if available)
    info["summary"] += f" has {available_names}; init() would choose {info['chosen']} on {device}"
    if device.type != "cpu":
        names = [f"{device.type}:{index}" for index in range(torch.accelerator.device_count())]
        info["devices"] = _check_devices(names, problems)
    return report


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(collect_report()), encoding="utf-8")
