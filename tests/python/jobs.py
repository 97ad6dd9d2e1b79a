"""The rank script of the start-up tests, and a parser for the reports that it prints."""

import json

from support import wait_for_exit, write_script

# The optional argument is a JSON object with the keyword arguments of init().
_REPORT_SCRIPT = """
    import dataclasses, datetime, json
    import torch, torch.distributed as dist, unisono.torch
    dist.TCPStore = sys.modules["torch.distributed.rendezvous"].TCPStore = None
    options = json.loads(sys.argv[1]) if sys.argv[1:] else {}
    seconds = options.pop("seconds", 100)
    world = unisono.torch.init(timeout=datetime.timedelta(seconds=seconds), **options)
    total = torch.tensor([world.rank + 1])
    dist.all_reduce(total)
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    report = {"total": total.item(), "transport": backend.transport, **dataclasses.asdict(world)}
    report["routes"] = [backend.route(rank) for rank in range(world.world_size)]
    print_line(json.dumps(report, default=str))
"""


def write_report_script(directory):
    return write_script(directory, _REPORT_SCRIPT, "report.py")


def collect_reports(size, *processes, **expected):
    """Returns the reports sorted by rank, after checking the all_reduce sum and `expected`."""
    output = "".join(wait_for_exit(process).stdout for process in processes)
    reports = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    reports.sort(key=lambda report: report["rank"])
    assert [report["rank"] for report in reports] == list(range(size)), output
    expected.update(world_size=size, total=size * (size + 1) // 2)
    for report in reports:
        assert {name: report[name] for name in expected} == expected
    return reports
