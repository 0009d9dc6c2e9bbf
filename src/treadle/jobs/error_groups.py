"""Which errors are the same error: those of one type whose messages differ only in ids and numbers."""

import hashlib
import re
from collections.abc import Sequence

from treadle.jobs.outcomes import ErrorInfo

_LONGEST = 2000  # characters of a message that are compared
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_WORD = re.compile(r"[\w.+-]{1,64}@[\w.-]+|[A-Za-z0-9]+")
_ID = re.compile(
    r"""
    .*@.*                           # an email address
    | (0x)?(?=.*\d)[0-9a-f]+        # a number, perhaps in hexadecimal
    | [0-9a-f]{8,}
    | (?=.{6})[a-z]*\d+[a-z].*      # letters and digits, mixed
    """,
    re.IGNORECASE | re.VERBOSE,
)
_NUMBERS = re.compile(r"-?\d+(?:(?:[-.:]|, ?)-?\d+)*")  # a decimal, a date, an address or a list is one value
# An HTTP status is a number, but says which error it is.
_STATUS = re.compile(r"\b(?:http|status|status_code|code|error|returned)\W{1,3}([45]\d\d)\b", re.IGNORECASE)


def error_group(errors: Sequence[ErrorInfo]) -> str:
    """A short name for the last of a job's errors, which jobs with the same error share."""
    text = "".join(f"{last.type}\n{_status(last.message)}{_without_ids(last.message)}" for last in errors[-1:])
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=6).hexdigest()


def _status(message: str) -> str:
    found = _STATUS.search(message[:_LONGEST])
    return f"{found[1]} " if found else ""


def _without_ids(message: str) -> str:
    text = _UUID.sub("0", message[:_LONGEST])
    text = _WORD.sub(lambda word: "0" if _ID.fullmatch(word[0]) else word[0], text)
    return _NUMBERS.sub("0", text)[: _LONGEST // 4]  # or the length of an id would move the place of the cut
