"""Weight formats: each described once, then decoded and encoded by NumPy here and by kernels on the devices."""

from gpullm.quant.codec import TYPE_CODES, block_values, decode, storage_bytes
from gpullm.quant.descriptions import FORMATS
from gpullm.quant.encoder import ENCODABLE, check_encodable, encode
from gpullm.quant.format import Recipe

FLOAT_TYPES = ("F32", "F16", "BF16")
"""The types that kernels load and store as they are. Every other format is read through its recipe."""

CACHE_TYPES = (*FLOAT_TYPES, "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL")
"""The KV cache types, which every device can both encode and attend to."""

__all__ = [
    "CACHE_TYPES",
    "ENCODABLE",
    "FLOAT_TYPES",
    "FORMATS",
    "TYPE_CODES",
    "Recipe",
    "block_values",
    "check_encodable",
    "decode",
    "encode",
    "storage_bytes",
]
