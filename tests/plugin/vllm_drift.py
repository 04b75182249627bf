"""Prints which of the functions that the plugin depends on differ in another vLLM.

    python -m tests.plugin.vllm_drift OTHER_VLLM_FOLDER [DIFF_FILE]

Run it under the tested release. The other one is only read, so it need not import.
"""

import ast
import difflib
import inspect
import pkgutil
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import vllm

from model_patches import engine
from model_patches.engine.patches import MIRRORED, PATCHES

TESTED = Path(vllm.__file__).parent
ENGINE = Path(engine.__file__).parent
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
MEMBERS = "<members>"  # of a class, where a new one may be a new duty of ours
# Without a GPU our classes inherit from another platform's model.
ON_A_GPU = {
    "vllm.model_executor.models.qwen3_5": "vllm.models.qwen3_5.nvidia.model",
    "vllm.model_executor.models.qwen3_5_mtp": "vllm.models.qwen3_5.nvidia.mtp",
}


def is_vllms(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "vllm"


def place_of(thing):
    return thing.__module__, thing.__qualname__


def subclassed():
    """Each method that a class of ours overrides, where vLLM defines it."""
    for found in pkgutil.walk_packages([str(ENGINE)], f"{engine.__name__}."):
        for ours in vars(import_module(found.name)).values():
            if not inspect.isclass(ours) or ours.__module__ != found.name:
                continue
            names = {name for base in ours.__mro__ if not is_vllms(base) for name in vars(base)}
            for base in filter(is_vllms, ours.__mro__):
                module, name = place_of(base)
                for each in module, ON_A_GPU.get(module, module):
                    yield each, f"{name}.{MEMBERS}"
                    yield from ((each, f"{name}.{member}") for member in names & vars(base).keys())


def patched():
    for patch in PATCHES:
        owner = pkgutil.resolve_name(patch.owner)
        if inspect.ismodule(owner):
            stock = getattr(owner, patch.name)
            yield place_of(stock) if is_vllms(stock) else (owner.__name__, patch.name)
        elif is_vllms(owner):
            module, name = place_of(owner)
            is_method = source_of(TESTED, module, f"{name}.{patch.name}")
            yield module, f"{name}.{patch.name if is_method else '__init__'}"


def mirrored():
    for names in MIRRORED.values():
        yield from (place_of(pkgutil.resolve_name(name)) for name in names)


def imported():
    for file in ENGINE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm":
                yield from ((node.module, alias.name) for alias in node.names)


@cache
def parsed(root, module):
    stem = root.joinpath(*module.split(".")[1:])
    for file in stem / "__init__.py", stem.with_suffix(".py"):
        if file.is_file():
            tree = ast.parse(file.read_text("utf-8"))
            for node in ast.walk(tree):
                if isinstance(node, DEFINITIONS):
                    node.body = [line for line in node.body if not is_docstring(line)] or node.body
            return tree
    return None


def is_docstring(node):
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def source_of(root, module, qualified):
    """Without comments and docstrings. None if it is not defined there."""
    node = parsed(root, module)
    for name in qualified.split("."):
        members = {n.name: n for n in getattr(node, "body", ()) if isinstance(n, DEFINITIONS)}
        if node and name == MEMBERS:
            return "\n".join(sorted(members))
        node = members.get(name)
    return node and ast.unparse(node)


def has_name(root, module, name):
    words = ast.dump(tree) if (tree := parsed(root, module)) else ""
    return repr(name) in words or parsed(root, f"{module}.{name}") is not None


def differences(other):
    """For each thing that differs: how we use it, its name, how it differs, and the diff."""
    uses = {"patched": patched, "subclassed": subclassed, "mirrored": mirrored}
    for use, places in uses.items():
        for place in sorted(set(places())):
            name, (old, new) = ":".join(place), (source_of(r, *place) for r in (TESTED, other))
            if old != new:
                lines = ((text or "").splitlines() for text in (old, new))
                diff = difflib.unified_diff(*lines, name, name, lineterm="")
                yield use, name, "changed" if new else "missing", "\n".join(diff)
    for place in sorted({*imported(), *((p.owner, p.name) for p in PATCHES if ":" not in p.owner)}):
        if has_name(TESTED, *place) and not has_name(other, *place):
            yield "imported", ":".join(place), "missing", ""


def main(other, diff_file=None):
    if not Path(other, "__init__.py").is_file():
        sys.exit(f"{other} is not the folder of the vllm package")
    found = list(differences(Path(other)))
    print(f"{len(found)} of the things that the plugin uses differ from vLLM {vllm.__version__}'s:")
    for use, name, how, _ in found:
        print(f"  {use:<10}  {how:<7}  {name}")
    if diff_file:
        Path(diff_file).write_text("".join(f"{diff}\n" for *_, diff in found if diff), "utf-8")
        print(f"The differences are in {diff_file}")


if __name__ == "__main__":
    main(*sys.argv[1:])
