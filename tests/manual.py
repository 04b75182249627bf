"""The manual's pages, and the Python examples on them."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def manual(name):
    return (DOCS / name).read_text("utf-8")


def examples(name):
    return re.findall(r"```python\n(.*?)```", manual(name), re.DOTALL)
