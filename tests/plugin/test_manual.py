"""The manual against the code."""

import re
from pathlib import Path

import corex_ops

ROOT = Path(__file__).parents[2]


def test_the_ops_page_lists_every_op_and_its_examples_run():
    page = (ROOT / "docs" / "ops.md").read_text(encoding="utf-8")
    table = page[page.index("| Family |") : page.index("## What all")]
    assert set(re.findall(r"`(\w+)`", table)) == set(corex_ops.__all__) - {
        "why_not",
        "QuantizedWeight",
        "pack_int4",
    }
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert names["ids"].shape == (2, 3) and names["y"].shape == (2, 96)


def test_the_readme_links_every_page():
    linked = set(
        re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text(encoding="utf-8"))
    )
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}
