"""Python 3.10 and torch 2.1, beside vLLM 0.6.3, as on a CoreX machine."""

import json
import shutil
from pathlib import Path

import pytest

from corex_ops.compat import MODULES
from tests.portability.environments import FOLDER, ROOT, run

pytestmark = pytest.mark.compat

# What `import vllm` needs, at the versions of its day.
VLLM_NEEDS = """psutil sentencepiece py-cpuinfo transformers protobuf aiohttp openai pillow pyzmq
prometheus-client msgspec gguf mistral-common einops cloudpickle nvidia-ml-py numpy<2"""
# vLLM 0.6.3 is made for torch 2.4. A vendor's copy has some such patch.
BACKPORT = "import torch.library\ntorch.library.impl_abstract = lambda name: lambda fake: fake\n"
IMPORTS = "\n".join(f"from vllm import {name}\nprint({name}.__name__)" for name in MODULES)


@pytest.fixture(scope="module")
def vllm_folder(like_corex):
    like_corex.install("--no-deps", "--link-mode=copy", "vllm==0.6.3")
    like_corex.install("--exclude-newer=2024-10-20", *VLLM_NEEDS.split())
    folder = like_corex.bin.parent / "lib" / "python3.10" / "site-packages" / "vllm"
    for library in folder.glob("*.so"):
        library.unlink()
    (folder / "__init__.py").write_text(BACKPORT + (folder / "__init__.py").read_text())
    return folder


@pytest.fixture
def with_old_modules(vllm_folder, broken_library):
    files = [Path(shutil.copy(broken_library, vllm_folder / f"{name}.so")) for name in MODULES]
    yield files
    for file in files:
        file.unlink(missing_ok=True)


def test_the_ops_modules_and_blocks(like_corex):
    """The tests run beside the installed package, with none of the checkout's source."""
    shutil.copytree(ROOT / "tests", FOLDER / "suite" / "tests", dirs_exist_ok=True)
    tests = "tests/portability/in_torch21/test_blocks.py", "tests/compat", "tests/ops"
    command = like_corex.python, "-m", "pytest", "-q", f"--config-file={ROOT / 'pyproject.toml'}"
    options = "--rootdir=.", "--override-ini=pythonpath=", "-m", "not gpu and not large"
    # These need torch.compile's fakes, transformers' model, or float16 in torch's own CPU kernels.
    options += ("--ignore=tests/ops/test_instruction_sets.py",)
    options += "--ignore=tests/compat/test_gdn_modules.py", "-k"
    left_out = "opcheck or compiles or on_meta or reference] or reference- or reference_in_chunks"
    options += (f"not ({left_out})",)
    run(*command, *options, *tests, cwd=FOLDER / "suite", COREX_TEST_EXAMPLES=5)


def test_doctor(like_corex, vllm_folder):
    command = "doctor", "--model=35B-A3B", "--tp=4", "--dtype=float16", "--json"
    report = json.loads(run(like_corex.bin / "corex-ops", *command))
    assert report["ok"] and report["versions"]["torch"].startswith("2.1.0")
    assert report["library"]["error"] is None and len(report["modules"]) == len(MODULES)
    assert any("needs vLLM 0.35 or 0.36" in finding["problem"] for finding in report["findings"])


def test_under_an_old_vllm_the_plugin_says_so_once(like_corex, vllm_folder):
    code = (
        "import vllm, vllm.plugins\n"
        "state = lambda: [*vllm.ModelRegistry.get_supported_archs(), *dir(vllm.envs)]\n"
        "before = state()\n"
        "for _ in range(3): vllm.plugins.load_general_plugins()\n"
        "print('UNCHANGED', state() == before)"
    )
    output = run(like_corex.python, "-c", code)
    assert output.count("the model override needs vLLM 0.35 or 0.36") == 1
    assert "UNCHANGED True" in output and "Failed to load" not in output


def test_shims_replace_the_old_modules(like_corex, with_old_modules):
    assert "undefined symbol" in run(like_corex.python, "-c", IMPORTS, check=False)
    run(like_corex.bin / "corex-ops", "shims", "install")
    use = "\nfrom torch import eye"
    use += "\nprint(corex_moe_topk_softmax.moe_topk_softmax(eye(3), 1, True)[1].tolist())"
    lines = run(like_corex.python, "-c", IMPORTS + use).splitlines()
    assert lines[-len(MODULES) - 1 :] == [
        *(f"corex_ops.compat.{m}" for m in MODULES),
        "[[0], [1], [2]]",
    ]
    run(like_corex.bin / "corex-ops", "shims", "remove")
    assert all(file.is_file() for file in with_old_modules)
