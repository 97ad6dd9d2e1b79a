"""dev.py"""

import ast
import sys
from pathlib import Path

from support import ROOT, linux_only, run_command, wait_until, write_script


def test_old_python_gets_the_version_message_before_any_import_fails():
    path = ROOT / "dev.py"
    ast.parse(path.read_text(), feature_version=(3, 5))
    program = (
        "import runpy, sys; sys.version_info = (3, 9, 6); sys.modules['devtools'] = None;"
        "runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    assert (
        "needs Python 3.10 or later"
        in run_command(sys.executable, "-c", program, path, status=1).stderr
    )


def run_with_devtools(directory, text, status=0):
    script = write_script(directory, text)
    return run_command(sys.executable, script, env={"PYTHONPATH": ROOT}, status=status)


@linux_only
def test_failure_of_a_background_phase_fails_ci(tmp_path):
    text = """
        from devtools.ci import run_in_background
        def run_phase(): sys.exit("a finding")
        with run_in_background(run_phase):
            print_line("foreground")
    """
    result = run_with_devtools(tmp_path, text, status=1)
    assert result.stdout == "foreground\n"
    assert "a finding" in result.stderr and "run_phase failed with status 1" in result.stderr


@linux_only
def test_failure_in_the_foreground_ends_the_background_commands(tmp_path):
    text = """
        import subprocess
        from devtools.ci import run_in_background
        reader, writer = os.pipe()
        def run_phase():
            child = subprocess.Popen(["sleep", "1000"], stdout=writer, stderr=writer)
            os.write(writer, str(child.pid).encode())
            child.wait()
        with run_in_background(run_phase):
            print_line(os.read(reader, 20).decode())
            sys.exit(3)
    """
    command_line = Path("/proc", run_with_devtools(tmp_path, text, 3).stdout.strip(), "cmdline")

    def has_exited():
        try:
            return not command_line.read_bytes()
        except OSError:
            return True

    wait_until(has_exited)


@linux_only
def test_torch_versions_are_tested_without_build_tools(tmp_path):
    (tmp_path / "bin").mkdir()
    build_tools = ["cc", "c++", "g++-16", "x86_64-linux-gnu-gcc-12", "clang++", "ld.gold", "cmake"]
    for name in [*build_tools, "ip", "ldd", "sh"]:
        (tmp_path / "bin" / name).touch()
    text = """
        from pathlib import Path
        from devtools.torch_versions import link_programs_except_build_tools
        directory = Path(__file__).parent
        link_programs_except_build_tools([directory / "bin"], directory / "links")
    """
    run_with_devtools(tmp_path, text)
    assert sorted(path.name for path in (tmp_path / "links").iterdir()) == ["ip", "ldd", "sh"]
