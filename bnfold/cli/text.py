"""Users' text stays text."""


def printable(text: str) -> str:
    """Names come from the model, so they must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
