"""What a type checker sees in a user's program."""

from pathlib import Path

import pytest

import corex_ops
from corex_ops import reference

api = pytest.importorskip("mypy.api")


def test_strict_mypy_finds_the_public_names(tmp_path, monkeypatch):
    names = [name for name in corex_ops.__all__ if hasattr(reference, name)]
    program = tmp_path / "program.py"
    program.write_text(
        "from corex_ops.compat import corex_gdn_qk_map, ix_unified_bridge\n"
        f"from corex_ops.reference import dequantize, {', '.join(names)}\n"
    )
    config = tmp_path / "mypy.ini"
    config.write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\n[mypy-torch.*]\nfollow_imports = skip\n"
    )
    monkeypatch.setenv("MYPYPATH", str(Path(corex_ops.__file__).parents[1]))
    out, _, status = api.run([f"--config-file={config}", f"--cache-dir={tmp_path}", str(program)])
    assert status == 0, out
