"""Makes text from a pod, a server or a user safe to show in a status, a log or a terminal."""


def sanitise(text: str, *, max_bytes: int | None = None, escape: bool = False) -> str:
    """Returns one printable line, which cannot forge another or steer a terminal.

    An unprintable character becomes a space, or with `escape` its Python escape, such as `\\n`.
    """
    text = text[: 4 * max_bytes] if max_bytes else text
    if not text.isprintable():
        text = "".join(c if c.isprintable() else repr(c)[1:-1] if escape else " " for c in text)
    line = " ".join(text.split())
    if max_bytes and len(data := line.encode()) > max_bytes:
        return data[: max_bytes - 3].decode(errors="ignore") + "..."
    return line
