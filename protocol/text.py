"""Text as bytes, and back: UTF-8 whatever the locale, with other bytes passing unchanged."""


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")
