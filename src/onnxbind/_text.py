"""Text from models and files, made safe to show."""


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Escape every character that a terminal could act on; `keep_lines` spares line feeds."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or (keep_lines and char == "\n") else ascii(char)[1:-1] for char in text
    )


def shortened(text: str, width: int = 80) -> str:
    """Cut `text` to `width` characters, marking the cut."""
    return text if len(text) <= width else f"{text[: width - 3]}..."


def is_unicode(text: str) -> bool:
    """Whether UTF-8 can hold `text`: it has no lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
