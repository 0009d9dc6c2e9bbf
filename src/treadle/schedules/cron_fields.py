"""The five fields of a cron expression: what each may hold, and the values that a term stands for."""

import re
from typing import NamedTuple

from treadle.model.errors import InvalidOption

_TERM = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>\d+))?", re.ASCII)


class Term(NamedTuple):
    """One of a field's comma-separated parts, such as `5`, `fri-mon` or `*/15`."""

    values: list[int]
    step: int
    wraps: bool


class Field(NamedTuple):
    """One position in a cron expression."""

    name: str
    least: int
    most: int
    cycle: int  # how many values pass before they repeat; a weekday has both 0 and 7 for Sunday
    unit: str | None  # the keyword of timedelta for one step
    names: tuple[str, ...] = ()
    special: str | None = None  # a pattern for the terms that depend on the month, which cronsim reads

    def is_special(self, term: str) -> bool:
        """Whether the term is one such as `l`, the last day, or `mon#2`, the second Monday."""
        return bool(self.special and re.fullmatch(self.special, term))

    def read(self, term: str) -> Term:
        """Parses a term that is not special. Raises InvalidOption, with the end of a sentence that says why."""
        if not (parts := _TERM.fullmatch(term)):
            raise self._unreadable(term)
        if (step := int(parts["step"] or 1)) == 0:
            raise InvalidOption(f"the step in {term!r:.40} must be 1 or more")
        first, last = self.least, self.most
        if parts["first"]:
            first = self._number(parts["first"], term)
            last = self._number(parts["last"], term) if parts["last"] else last if parts["step"] else first
        if first <= last:
            return Term(list(range(first, last + 1, step)), step, False)
        values = range(first, last + self.cycle + 1, step)
        return Term([(value - self.least) % self.cycle + self.least for value in values], step, True)

    def _number(self, word: str, term: str) -> int:
        if word in self.names:
            return self.names.index(word) + self.least
        if word.isdigit() and self.least <= int(word) <= self.most:
            return int(word)
        if word.isalpha() and word[:3] in self.names and word[3:] != "l":
            raise InvalidOption(f"names have three letters, so write {word[:3]!r} for {word!r:.40}")
        raise self._unreadable(term)

    def _unreadable(self, term: str) -> InvalidOption:
        if term == "?":
            return InvalidOption(
                "write '*' for '?'. If the line is from Quartz, also name its weekdays, as Sunday is 0"
            )
        takes = f"{self.least} to {self.most}" + (f" or {self.names[0]} to {self.names[-1]}" if self.names else "")
        also = {"day": ", and also L and LW", "weekday": ", and also forms like 5L and fri#2"}.get(self.name, "")
        return InvalidOption(
            f"the {self.name} cannot be {term!r:.40}. It takes {takes}, in lists, ranges and steps{also}"
        )


_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")

DAY = Field("day", 1, 31, 31, "days", special="lw?")
MONTH = Field("month", 1, 12, 12, None, _MONTHS)
WEEKDAY = Field("weekday", 0, 7, 7, "days", _WEEKDAYS, rf"0?[0-7]l|(0?[0-7]|{'|'.join(_WEEKDAYS)})#0?[1-5]")
FIELDS = (Field("minute", 0, 59, 60, "minutes"), Field("hour", 0, 23, 24, "hours"), DAY, MONTH, WEEKDAY)
