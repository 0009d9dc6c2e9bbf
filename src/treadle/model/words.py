"""Wording that messages, the command line and the dashboard share."""


def counted(count: int, noun: str = "job") -> str:
    """A count with its noun, such as "2 jobs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
