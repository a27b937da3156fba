"""Finds what a `$ref` points to. Nothing is ever fetched."""

from typing import Any
from urllib.parse import unquote

from gpullm.errors import UnsupportedError


def resolve(root: Any, reference: str) -> Any:
    document, _, pointer = reference.partition("#")
    if document and document != str(root.get("$id", "")).partition("#")[0]:
        raise UnsupportedError(
            f"json_schema refers to {reference[:100]!r}, but only a $ref within the schema is followed"
        )
    if pointer and not pointer.startswith("/"):
        raise UnsupportedError(
            f"json_schema refers to the $anchor {reference[:100]!r}; use a pointer like #/$defs/name"
        )
    target = root
    for step in unquote(pointer).split("/")[1:]:
        children = {str(index): child for index, child in enumerate(target)} if isinstance(target, list) else target
        key = step.replace("~1", "/").replace("~0", "~")
        if not isinstance(children, dict) or key not in children:
            raise ValueError(f"json_schema refers to {reference[:100]!r}, which it does not have")
        target = children[key]
    return target
