"""Puts errors and counts into words that are safe to log and to store."""

from pydantic import ValidationError

_LONGEST = 500


def describe(error: BaseException) -> str:
    """One short printable line. Validation errors leave out the values, which may be secret."""
    if isinstance(error, ValidationError):
        problems = error.errors(include_url=False, include_input=False, include_context=False)
        detail = "; ".join(
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
            for problem in problems[:5]
        )
    else:
        try:
            detail = str(error)
        except Exception:
            detail = ""
    return printable(f"{type(error).__name__}: {detail}".removesuffix(": ")[:_LONGEST])


def printable(text: str) -> str:
    """Escape line breaks and terminal controls."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
