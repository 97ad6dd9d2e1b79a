"""The examples for mpi4py's users."""

import hashlib
import runpy
import shutil
import sys

import pytest

from support import ROOT, UNISONO, run_command, wait_for_exit

ARGUMENTS = {
    "heat_equation.py": ["--width", 50, "--tolerance", 0.01],
    "manager_worker.py": ["--width", 530],  # A band is large enough to travel out of band.
}


def run_example(name, rank_count, transport="auto"):
    command = [UNISONO, "run", "-n", rank_count, ROOT / "examples" / name, *ARGUMENTS[name]]
    return run_command(*command, env={"UNISONO_TRANSPORT": transport}).stdout


def test_heat_equation_is_independent_of_the_rank_count():
    expected = run_example("heat_equation.py", 1)
    assert int(expected.split()[0]) > 100  # Enough steps for heat to cross every halo.
    assert run_example("heat_equation.py", 3) == expected


def test_manager_assembles_the_image_of_a_serial_computation():
    example = runpy.run_path(str(ROOT / "examples" / "manager_worker.py"))
    checksum = hashlib.sha256(example["count_iterations"](range(530), 530).tobytes()).hexdigest()
    assert checksum[:16] in run_example("manager_worker.py", 3)


@pytest.mark.long
@pytest.mark.parametrize("name", ARGUMENTS)
def test_output_equals_that_of_mpi4py(network, name):
    launcher = shutil.which("mpiexec.openmpi")
    if launcher is None:
        pytest.skip("needs Open MPI and mpi4py: `dev.py test --all` installs them")
    host, _ = network.create_host_pair()  # Open MPI listens on every interface.
    host.run_shell("hostname localhost")
    job = host.start(
        *[launcher, "--allow-run-as-root", "--oversubscribe", "-n", 3, sys.executable],
        *[ROOT / "tests/python/mpi4py_programs" / name, *ARGUMENTS[name]],
        env={"MPI4PY_MPIABI": "openmpi"},
    )
    expected = wait_for_exit(job).stdout
    assert "checksum" in expected
    assert [run_example(name, 3), run_example(name, 4, "tcp")] == [expected] * 2
