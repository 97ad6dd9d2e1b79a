"""The manual's samples and links. docs/contributing.md has the conventions."""

import dataclasses
import functools
import re
import shlex

import pytest

import native
from support import ROOT, UNISONO, run_command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- ((?:run|fragment)\b.*?) -->\n+)?```(\w*)\n((?s:.*?))^```$", re.M)


@dataclasses.dataclass
class Sample:
    location: str
    directive: str
    language: str
    text: str


def find_samples(*languages):
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start()) + 1
            if block[2] in languages and block[1] != "fragment":
                yield Sample(f"{page.stem}_{line}", block[1] or "", block[2], block[3])


def parametrize_samples(*languages):
    return pytest.mark.parametrize(
        "sample", list(find_samples(*languages)), ids=lambda s: s.location
    )


@parametrize_samples("python")
def test_python_sample_runs(sample, tmp_path):
    compile(sample.text, sample.location, "exec")
    if not sample.text.startswith(("import ", "from ")) or sample.location.startswith("recipes_"):
        return  # test_recipes.py runs the recipes.
    (tmp_path / "sample.py").write_text(sample.text, encoding="utf-8")
    flags = shlex.split(sample.directive.removeprefix("run")) or ["-n", 2]
    run_command(UNISONO, "run", *flags, "sample.py", cwd=tmp_path)


def test_c_and_cpp_samples_build_and_run(tmp_path):
    sources = []
    for sample in find_samples("c", "cpp"):
        if "int main(" in sample.text:
            sources.append(tmp_path / f"{sample.location}.{sample.language}")
            sources[-1].write_text(sample.text, encoding="utf-8")
    assert {source.suffix for source in sources} == {".c", ".cpp"}
    prefix = native.install_library(tmp_path / "prefix")
    for program in native.build_programs(
        tmp_path / "build", sources, f"-DCMAKE_PREFIX_PATH={prefix}"
    ):
        native.run_on_two_ranks(prefix, program, cwd=tmp_path)


@functools.cache
def _get_options(command):
    return set(re.findall(r"(?<![\w-])--?\w[\w-]*", run_command(UNISONO, command, "--help").stdout))


def test_commands_use_options_that_exist():
    uses = [
        (sample.location, *use)
        for sample in find_samples("sh")
        for use in re.findall(
            r"\bunisono (\w+)((?: -\S+(?: [^\s.#-]+(?= |$))?)*)", sample.text, re.M
        )
    ]
    assert uses
    for location, command, arguments in uses:
        used = {token.partition("=")[0] for token in arguments.split() if token.startswith("-")}
        assert used <= _get_options(command), location


def _get_anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in _get_anchors(target)), (path, anchor)


def test_troubleshooting_quotes_errors_that_exist():
    directories = ("cmake", "bindings", "devtools", "python", "src", "tools")
    files = (file for name in directories for file in (ROOT / name).rglob("*"))
    sources = [file for file in files if file.suffix in (".cmake", ".cpp", ".hpp", ".py")]
    code = re.sub(r'"\s+f?"', "", "".join(file.read_text(encoding="utf-8") for file in sources))
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    causes = re.findall(r"^\| (.*?) \|", page.partition("## No error")[0], re.M)
    quotes = re.findall(r"`(.*?)`", "".join(causes))
    assert quotes and [quote for quote in quotes if quote not in code] == []
