"""Weight formats: each described once, then decoded by NumPy here and by generated kernels on the devices."""

from gpullm.quant.codec import ENCODABLE, block_values, decode, encode, storage_bytes
from gpullm.quant.descriptions import FORMATS
from gpullm.quant.format import FloatFormat, Recipe

FLOAT_TYPES = tuple(name for name, quant in FORMATS.items() if isinstance(quant, FloatFormat))

__all__ = ["ENCODABLE", "FLOAT_TYPES", "FORMATS", "Recipe", "block_values", "decode", "encode", "storage_bytes"]
