"""English prose that every installation has: a few topics of Python's own documentation."""

from pydoc_data.topics import topics

PASSAGES = [topics[name] for name in ("objects", "naming", "exceptions", "debugger")]
