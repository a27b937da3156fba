"""One module for each `clip.projector_type`. Each sets `PROJECTOR` to its class."""
