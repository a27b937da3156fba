"""Write the table of architectures in docs/architectures.md, from the docstrings of their files and classes.

python -m bench.architecture_table

It replaces all that lies between the page's two marks, so it also resolves a merge conflict there.
"""

import importlib
from pathlib import Path

from gpullm.models import architecture_modules

PAGE = Path(__file__).parents[1] / "docs" / "architectures.md"
START, END = "<!-- `python -m bench.architecture_table` writes this part. -->\n", "<!-- The generated part ends. -->\n"


def summary(documented: object) -> str:
    """Return the first line of a docstring, as a table's cell."""
    assert documented.__doc__, f"{documented} needs a docstring"
    return documented.__doc__.splitlines()[0].removesuffix(".").replace("|", r"\|")


def page() -> str:
    """Return the text of docs/architectures.md, with a current table."""
    modules = {name: importlib.import_module(path) for name, path in architecture_modules().items()}
    lines = [
        f"A file's `general.architecture` must be one of these {len(modules)}.\n",
        "| Architecture | Models | Design |",
        "| --- | --- | --- |",
        *(f"| `{name}` | {summary(module)} | {summary(module.MODEL)} |" for name, module in modules.items()),
    ]
    text = PAGE.read_text("utf-8")
    return "\n".join([text[: text.index(START)] + START, *lines, "", text[text.index(END) :]])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
