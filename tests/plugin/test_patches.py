"""The one list of patches, and the report on what another release of vLLM has changed."""

import ast
import inspect
import pkgutil
import shutil
from pathlib import Path

import pytest

from model_patches.engine import patches
from tests.plugin import vllm_drift

PACKAGE = Path(patches.__file__).parents[1]
SOURCES = {file: ast.parse(file.read_text("utf-8")) for file in PACKAGE.rglob("*.py")}


def names_from(tree, *packages):
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (getattr(node, "module", None) or alias.name).partition(".")[0] in packages:
                yield alias.asname or alias.name.partition(".")[0]


def test_only_the_engine_and_the_commands_import_vllm_and_nothing_imports_mocks():
    def parts(package):
        users = (file for file, tree in SOURCES.items() if any(names_from(tree, package)))
        return {file.relative_to(PACKAGE).parts[0] for file in users}

    assert parts("vllm") == {"engine", "tools"} and not parts("unittest")


def test_nothing_assigns_to_a_name_of_vllms_but_through_the_list():
    def root(node):
        return root(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", None)

    found = []
    for file, tree in SOURCES.items():
        theirs = set(names_from(tree, "vllm"))
        for node in ast.walk(tree):
            is_set = isinstance(node, ast.Call) and root(node.func) == "setattr"
            is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if (is_set or is_stored) and root(node.args[0] if is_set else node) in theirs:
                found.append(f"{file}:{node.lineno}")
    assert found == []


def test_every_patch_is_in_use():
    trees = [tree for file, tree in SOURCES.items() if file.name != "patches.py"]
    used = {n.attr for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Attribute)}
    listed = {name for name, value in vars(patches).items() if isinstance(value, patches.Patch)}
    assert len(listed) == len(patches.PATCHES) and listed <= used


@pytest.mark.parametrize("patch", patches.PATCHES, ids=lambda patch: patch.name)
def test_every_patch_replaces_something(patch):
    owner = pkgutil.resolve_name(patch.owner)
    assert hasattr(owner, patch.name) or f"self.{patch.name}" in inspect.getsource(owner)


def test_the_report_names_what_changed_and_passes_over_comments(tmp_path):
    def all_but_source(folder, names):
        return [n for n in names if not (n.endswith(".py") or Path(folder, n).is_dir())]

    other = shutil.copytree(vllm_drift.TESTED, tmp_path / "vllm", ignore=all_but_source)

    def edit(file, old, new):
        text = (other / file).read_text("utf-8")
        assert old in text
        (other / file).write_text(text.replace(old, new), "utf-8")

    edit("v1/worker/gpu/model_runner.py", "# Common case.", "# The usual case.")
    edit("v1/worker/gpu/model_runner.py", "def update_requests(self, ", "def update_requests(me, ")
    edit("models/qwen3_5/nvidia/model.py", "self.reduce_inputs = ", "self.reduces = ")
    edit("model_executor/layers/logits_processor.py", "def _apply_head", "def _project")
    edit("v1/attention/backends/utils.py", "NULL_BLOCK_ID", "NO_BLOCK")
    found = {
        (use, name.partition(":")[2], how) for use, name, how, _ in vllm_drift.differences(other)
    }
    assert found == {
        ("mirrored", "GPUModelRunner.update_requests", "changed"),
        ("patched", "Qwen3_5RMSNorm", "changed"),
        ("patched", "LogitsProcessor", "changed"),
        ("subclassed", "LogitsProcessor._apply_head", "missing"),
        ("subclassed", "LogitsProcessor.<members>", "changed"),
        ("imported", "NULL_BLOCK_ID", "missing"),
    }
