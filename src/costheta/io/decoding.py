"""Decoding of text files."""

import chardet

from costheta._logging import logger
from costheta.errors import Message, ParameterError

# The other Latin code pages are excluded: in short cells they are indistinguishable from
# Windows-1252, and would turn "£5" into "Ł5".
_CANDIDATE_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "big5hkscs"),
)


def decode_text(data: bytes, name: str, encoding: str | None) -> str:
    """Decode the file `name` with `encoding`, or with the encoding that chardet detects."""
    if not data:
        return ""
    codec = encoding or _detect_encoding(data)
    try:
        text = data.decode(codec)
    except LookupError:
        raise ParameterError(
            "{encoding} must be a text encoding such as cp1252; {codec!r} is not an encoding.",
            codec=codec,
        ) from None
    except UnicodeError as error:
        raise ParameterError(
            "{name} is not text in {codec} ({reason}). "
            "If it is text, pass its encoding, such as {encoding='cp1252'}.",
            name=name,
            codec=codec,
            reason=str(error),
        ) from None
    if encoding:  # a detected codec consumes the BOM itself
        return text.removeprefix("\N{BYTE ORDER MARK}")
    if not (text.isascii() or codec.lower().startswith("utf")):
        template = "Decoded {name} as {codec}. If its characters are wrong, pass {encoding}."
        logger.info(Message(template, name=name, codec=codec))
    return text


def _detect_encoding(data: bytes) -> str:
    result = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_CANDIDATE_ENCODINGS)
    # chardet reports a short text with a NUL as binary. Most binary data is invalid UTF-8.
    return result["encoding"] or "utf-8"
