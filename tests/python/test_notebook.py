"""`unisono.spawn` where `__main__` cannot be imported, and in a real Jupyter kernel."""

import io
import os
import random
import re
import subprocess
import sys

import nbclient
import nbformat
import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from support import ROOT, TIMEOUT_SECONDS, run_command, start_process, wait_for_exit, write_script
from unisono._spawn_output import LineMerger

DEFINITIONS = """
import dataclasses, unisono
@dataclasses.dataclass
class Point:
    x: int
class CellError(Exception):
    pass
def make_function(offset):
    def add_offset(rank, point):
        if point is None:
            raise CellError(rank)
        return Point(point.x + offset + rank + unisono.Group().size)
    return add_offset
"""
CALLS = """
assert unisono.spawn(make_function(10), 2, [Point(100)]) == [Point(112), Point(113)]
try:
    unisono.spawn(make_function(0), 1, [None])
except CellError:
    print("caught")
"""


def test_closures_and_classes_work_without_an_importable_main(tmp_path):
    guarded_calls = "if __name__ == '__main__':" + CALLS.replace("\n", "\n    ")
    script = write_script(tmp_path, DEFINITIONS + guarded_calls)
    for arguments in (["-c", DEFINITIONS + CALLS], ["-"], [script]):
        process = start_process(sys.executable, *arguments, stdin=subprocess.PIPE)
        assert wait_for_exit(process, input=DEFINITIONS + CALLS).stdout == "caught\n"


def test_missing_cloudpickle_is_named():
    source = "import sys; sys.modules['cloudpickle'] = None\n" + DEFINITIONS + CALLS
    assert "pip install cloudpickle" in run_command(sys.executable, "-c", source, status=1).stderr


def _render_lines(text):
    """Applies each carriage return as a terminal or a notebook does."""
    lines = []
    for line in text.split("\n"):
        visible = ""
        for segment in line.split("\r"):
            visible = segment + visible[len(segment) :]
        lines.append(visible.rstrip())
    return lines


@pytest.mark.parametrize("seed", range(20))
def test_merged_output_keeps_each_line_whole_beside_progress_bars(seed):
    generator = random.Random(seed)
    pieces = ["line {}\n", "windows {}\r\n", "\r10% ####### {0}\r100% {0}\n"]
    texts = [
        "".join(generator.choice(pieces).format(f"{rank}.{index}") for index in range(10)) + "end"
        for rank in range(3)
    ]
    expected = [line.rstrip("\r").split("\r")[-1] for text in texts for line in text.split("\n")]
    merger = LineMerger(output := io.StringIO(), 3)
    while any(texts):
        rank, length = generator.randrange(3), generator.randrange(1, 12)
        merger.write_text(rank, texts[rank][:length])
        texts[rank] = texts[rank][length:]
    merger.end_lines()
    assert sorted(_render_lines(output.getvalue())[:-1]) == sorted(expected)


@pytest.fixture
def kernel_environment(monkeypatch, tmp_path):
    # Under pytest, ipykernel would not capture file descriptors as it does for users.
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")


@pytest.mark.usefixtures("kernel_environment")
def test_cell_shows_live_output_and_an_interrupt_ends_the_ranks():
    manager, client = start_new_kernel(startup_timeout=TIMEOUT_SECONDS)
    streams = {"stdout": "", "stderr": ""}
    errors = []

    def run_cell(source, should_interrupt=lambda: False):
        def handle_message(message):
            content = message["content"]
            if message["msg_type"] == "error":
                errors.append(content["ename"] + "".join(content["traceback"]))
            if message["msg_type"] == "stream":
                was_due = should_interrupt()
                streams[content["name"]] += content["text"]
                if should_interrupt() and not was_due:
                    manager.interrupt_kernel()

        client.execute_interactive(source, timeout=TIMEOUT_SECONDS, output_hook=handle_message)

    cell = """
import os, signal, time
from tqdm.notebook import tqdm
def wait(rank):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.write(1, f"pid {os.getpid()} é\\n".encode())
    bar = tqdm(total=4, desc=f"bar{rank}", mininterval=0)
    bar.update(3)
    time.sleep(600)
unisono.spawn(wait, 2)
"""
    try:
        run_cell(f"__file__ = {__file__!r}" + DEFINITIONS)  # As in some editors.
        run_cell(cell, lambda: bool(re.search("bar0.*3/4.*bar1.*3/4", streams["stderr"])))
        pids = re.findall(r"pid (\d+) é\n", streams["stdout"])
        assert len(pids) == 2 and not any(psutil.pid_exists(int(pid)) for pid in pids)
        assert len(errors) == 1 and errors[0].startswith("KeyboardInterrupt")
        run_cell(CALLS + "unisono.spawn(make_function(0), 1, [None])")
        assert streams["stdout"].endswith("caught\n")
        assert errors[1].startswith("CellError") and "raise CellError(rank)" in errors[1]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.usefixtures("kernel_environment")
def test_example_notebook_trains_on_two_ranks_and_plots_the_loss(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "train_in_notebook.ipynb", as_version=4)
    resources = {"metadata": {"path": os.fspath(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=2 * TIMEOUT_SECONDS, resources=resources).execute()
    outputs = {cell.id: cell.get("outputs") for cell in notebook.cells}
    text = "".join(output.text for output in outputs["training"])
    for rank in range(2):
        assert f"Unisono is active: rank {rank} of 2" in text and f"Rank {rank}: 100%" in text
    plot, accuracy = outputs["results"]
    assert "image/png" in plot.data and float(re.search(r"([\d.]+)%", accuracy.text)[1]) > 95
