"""Reads what a driver needs from a cubin, which is an ELF file, and the PTX that its line information embeds."""

import ctypes
import struct
from collections.abc import Iterator

from bench.standin.errors import CudaError, Status

_MAGIC = b"\x7fELF"
_HEADER = struct.Struct(
    "<32xQQ6xHHHHH"
)  # the offsets of the two tables, their entries' sizes and counts, and the names
_SECTION = struct.Struct("<I20xQQ")  # the name's offset, and the contents' offset and size
_SYMBOL = struct.Struct("<I20x")  # the name's offset
_SIZED, _REGISTER_COUNT = 4, 0x2F  # in `.nv.info`: the form of an attribute that has data, and one kind of attribute


def read_at(address: int) -> bytes:
    """Return the cubin at an address. No size comes with it, but it ends with one of its two tables."""
    if ctypes.string_at(address, len(_MAGIC)) != _MAGIC:
        raise CudaError(Status.INVALID_IMAGE, "the stand-in loads only cubins")
    return ctypes.string_at(address, _size(ctypes.string_at(address, _HEADER.size)))


class Cubin:
    """A parsed cubin."""

    def __init__(self, image: bytes) -> None:
        if not image.startswith(_MAGIC) or len(image) < _HEADER.size or len(image) < _size(image):
            raise CudaError(Status.INVALID_IMAGE, "the module is not a whole cubin")
        _, table, _, _, entry_size, count, names = _HEADER.unpack_from(image)
        entries = [_SECTION.unpack_from(image, table + index * entry_size) for index in range(count)]
        self._image = image
        self._sections = {self._string(entries[names][1] + name): (start, size) for name, start, size in entries}

    @property
    def ptx(self) -> str:
        """The PTX that the cubin was compiled from."""
        if not (name := next((name for name in self._sections if name.startswith(".nv_debug_ptx_txt")), None)):
            raise CudaError(Status.INVALID_IMAGE, "the cubin has no PTX; compile it with line information")
        return self._contents(name).replace(b"\0", b"\n").decode()

    @property
    def code(self) -> bytes:
        """The machine code of the cubin's only kernel."""
        (name,) = (name for name in self._sections if name.startswith(".text."))
        return self._contents(name)

    def registers(self, kernel: str) -> int:
        """Return the number of registers that a kernel uses per thread."""
        symbols = [name for (name,) in _SYMBOL.iter_unpack(self._contents(".symtab"))]
        counts = (struct.unpack("<II", data) for kind, data in self._attributes() if kind == _REGISTER_COUNT)
        strings = self._sections[".strtab"][0]
        return next(count for symbol, count in counts if self._string(strings + symbols[symbol]) == kernel)

    def _attributes(self) -> Iterator[tuple[int, bytes]]:
        data = self._contents(".nv.info")
        while data:
            form, kind, size = struct.unpack_from("<BBH", data)
            end = 4 + size * (form == _SIZED)
            yield kind, data[4:end]
            data = data[end:]

    def _contents(self, section: str) -> bytes:
        start, size = self._sections[section]
        return self._image[start : start + size]

    def _string(self, start: int) -> str:
        return self._image[start : self._image.index(0, start)].decode()


def _size(header: bytes) -> int:
    segments, sections, segment_size, segment_count, section_size, section_count, _ = _HEADER.unpack_from(header)
    return max(segments + segment_size * segment_count, sections + section_size * section_count)
