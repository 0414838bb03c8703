"""A text file's lines, whether or not it is gzipped."""

import codecs
import gzip
import io
import re
from collections.abc import Generator
from pathlib import Path

import webencodings

from bbvi.errors import InputError

MAX_LINE = 2**24
PROBE_BYTES = 2**20  # of a gzipped file, to see how far it is compressed


class TextFile:
    """A byte-order mark overrides the ``encoding``, which is UTF-8 by default."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        try:
            "a".encode(name := str(encoding or "utf-8"))
        except LookupError:
            raise InputError(f"data.encoding={name} is unknown; try utf-8, cp1252 or shift_jis.") from None
        with path.open("rb") as stream:
            self.path, self.gzipped = path, stream.read(2) == b"\x1f\x8b"
        with self.open() as stream:
            self.start = stream.read(4096)
        given = webencodings.Encoding(name, codecs.lookup(name))
        self.encoding = webencodings.decode(self.start[:3], given)[1].codec_info.name

    def open(self) -> io.BufferedReader | gzip.GzipFile:
        return gzip.GzipFile(self.path) if self.gzipped else self.path.open("rb")

    def size(self) -> float:
        """Its bytes when unpacked. Gzip records them only modulo 4 GiB, so its start is measured too."""
        if not self.gzipped:
            return self.path.stat().st_size
        with self.path.open("rb") as packed, gzip.open(packed) as stream:
            ratio = len(stream.read(PROBE_BYTES)) / packed.tell()
            return max(ratio * (packed.seek(-4, io.SEEK_END) + 4), int.from_bytes(packed.read(), "little"))

    def lines(self, limit: int = MAX_LINE) -> Generator[str, None, None]:
        start = self.start.decode(self.encoding, "replace")
        if len(re.findall(r"[\x00-\x08\x0e-\x19]", start)) > max(2, len(start) / 25):
            raise InputError("it is a binary file. If it is UTF-16 text, set data.encoding=utf-16-le.")
        try:
            with io.TextIOWrapper(self.open(), self.encoding, newline="") as text:
                line = text.readline(limit).removeprefix("\ufeff")
                while line:
                    if len(line) >= limit - 1:
                        raise InputError(f"it has a line of over {limit:,} characters, which is the limit.")
                    yield line
                    line = text.readline(limit)
        except UnicodeDecodeError as error:
            raise InputError(
                f"it is not {self.encoding} text (near {error.object[max(0, error.start - 12) :][:25]!r}). "
                "Name its encoding, as in data.encoding=cp1252 for Western Windows."
            ) from None
