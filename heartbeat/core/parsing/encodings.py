"""Text, however an editor or a shell saved it."""

import codecs
import re

from heartbeat.core.errors import UsageError

DOCUMENT_BYTES = 16 * 1024 * 1024

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What a paste from a web page, a `cat` of two files or DOS leaves behind, and nobody sees.
_INVISIBLE = str.maketrans({"\ufeff": "", "\u200b": "", "\x1a": "", "\xa0": " ", "\u202f": " ", "\r": "\n"})

# Colours from a tool's output, a Markdown fence, and a line of comment as editors allow it in JSON.
_WRAPPING = re.compile(r"\x1b\[[0-9;]*m|^```\w* *$|^[ \t]*// .*", re.MULTILINE)


def decode(data: bytes, origin: str) -> str:
    """The text, with every kind of line end as a newline."""
    if len(data) > DOCUMENT_BYTES:
        raise UsageError(f"{origin} is over {DOCUMENT_BYTES >> 20} MiB; split it, or use host lists")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise UsageError(f"{origin} is damaged or cut off; save it again as UTF-8") from None
        # Which legacy encoding it is cannot be known. That matters in a name, but not in a comment.
        text = data.decode(errors="replace")
        for number, line in enumerate(text.splitlines(), 1):
            if "\ufffd" in line.partition("#")[0]:
                raise UsageError(f"{origin}:{number}: this is not UTF-8; save the file as UTF-8") from error
    if "\0" in text:
        raise UsageError(f"{origin} holds zero bytes, so it is not text or is half-written; save it as UTF-8")
    return _WRAPPING.sub("", text.replace("\r\n", "\n").translate(_INVISIBLE))


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if data[1:4:2] == b"\0\0" and b"\0" not in data[0:4:2]:
        return "utf-16-le"
    if data[0:4:2] == b"\0\0" and b"\0" not in data[1:4:2]:
        return "utf-16-be"
    return "utf-8"
