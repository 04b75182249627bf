"""Imports run one way, in the order that the architecture page gives."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")
# What a model file of the user's own imports, on a card that has neither vLLM nor Triton.
FREE_OF_VLLM = {"flags", "paths", "blocks"}


def ranks(package):
    (line,) = re.findall(rf"^{package}: +(.*(?:\n +.*)*)", PAGE, re.MULTILINE)
    return {name: rank for rank, tier in enumerate(line.split(">")) for name in tier.split()}


def imports(package):
    """Each file's part of the package, and the dotted name of each thing that it imports."""
    for file in (ROOT / package).rglob("*.py"):
        part = file.relative_to(ROOT / package).with_suffix("").parts[0]
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = [node.module] if isinstance(node, ast.ImportFrom) else []
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                for alias in node.names:
                    yield part, ".".join([*prefix, alias.name]).split(".")


@pytest.mark.parametrize("package", ["corex_ops", "model_patches"])
def test_a_part_imports_only_those_after_it(package):
    rank = ranks(package)
    parts = {path.stem for path in (ROOT / package).iterdir() if is_source(path)}
    assert parts - {"__init__"} == set(rank)
    backwards = {
        (part, ".".join(name))
        for part, name in imports(package)
        if name[0] == package and part not in ("__init__", *name[1:2])
        if rank.get("".join(name[1:2]), -1) <= rank[part]
    }
    assert backwards == set()


def is_source(path):
    return path.suffix == ".py" or (path / "__init__.py").exists()


def test_the_ops_and_the_blocks_know_no_engine():
    engine = {"vllm", "transformers", "triton"}
    assert {name[0] for _, name in imports("corex_ops")} & {*engine, "model_patches"} == set()
    assert {n[0] for part, n in imports("model_patches") if part in FREE_OF_VLLM} & engine == set()


def test_only_the_bindings_hosts_include_a_framework():
    included = {
        (file.relative_to(ROOT / "kernels").as_posix(), header)
        for file in ROOT.glob("kernels/*/*")
        for header in re.findall(r'#include [<"]([\w/.]+)', file.read_text("utf-8"))
    }
    frameworks = ("torch/", "ATen/", "c10/", "paddle/")
    users = {file for file, header in included if header.startswith(frameworks)}
    assert users and all(file.startswith("bindings/host_") for file in users)


def test_kernel_families_include_only_those_after_them():
    rank = ranks("kernels")
    includes = {
        f"{file.parent.name}/{file.name}": re.findall(r'#include "(.*)"', file.read_text("utf-8"))
        for file in ROOT.glob("kernels/*/*")
    }
    graphlib.TopologicalSorter(includes).prepare()  # raises for a circle
    pairs = {(a.partition("/")[0], b.partition("/")[0]) for a in includes for b in includes[a]}
    assert {path.name for path in (ROOT / "kernels").iterdir() if path.is_dir()} == set(rank)
    backwards = {(a, b) for a, b in pairs if a != b and rank[b] <= rank[a]}
    assert backwards == {("formats", "common"), ("formats", "cpu"), ("formats", "linear")}
