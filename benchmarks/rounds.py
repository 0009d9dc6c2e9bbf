"""Runs trials in rounds that alternate, and sums up their figures."""

import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from fresh_stores import Stores

Trials = dict[str, Callable[[Stores], str]]  # by name; each keeps its figures, and returns them as text


class Part(Protocol):
    """Measures that share a table."""

    def trials(self) -> Trials:
        """Returns what to run in the next round."""

    def markdown(self) -> Iterator[str]:
        """Yields the lines of a table of the figures so far."""


def run_rounds(parts: Sequence[Part], rounds: int, save: Path | None = None, minutes: float = math.inf) -> list[str]:
    """Prints the parts' tables, and rewrites `save` with them after each trial. Returns the trials that failed."""
    failed: list[str] = []
    deadline = time.monotonic() + minutes * 60
    with Stores() as stores:
        for number, name, trial in _turns(parts, rounds):
            if time.monotonic() > deadline:
                print(f"Time ran out in round {number}, before: {name}.\n")
                break
            if failed.count(name) < 2 and not _attempt(f"Round {number}, {name}", trial, stores):
                failed.append(name)
            if save:
                save.write_text(_tables(parts))
    print(_tables(parts), end="", flush=True)
    return failed


def _turns(parts: Sequence[Part], rounds: int) -> Iterator[tuple[int, str, Callable[[Stores], str]]]:
    for number in range(1, rounds + 1):
        for part in parts:
            # Every other round runs backwards, so that a drift in the machine's speed favours nobody.
            for name, trial in list(part.trials().items())[:: 1 if number % 2 else -1]:
                yield number, name, trial


def exit_if_any(failed: list[str]) -> None:
    if failed:
        sys.exit(f"These lack a round or more, and their errors are above: {'; '.join(dict.fromkeys(failed))}.")


def _attempt(name: str, trial: Callable[[Stores], str], stores: Stores) -> bool:
    started = time.monotonic()
    try:
        figures = trial(stores)
    except Exception:
        print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
        return False
    print(f"{name}: {figures} ({time.monotonic() - started:.1f} s)", file=sys.stderr)
    return True


def _tables(parts: Sequence[Part]) -> str:
    return "\n".join("".join(f"{line}\n" for line in part.markdown()) for part in parts)


def summary(rounds: Sequence[float], unit: str = "") -> str:
    """Gives the median and half the range. The unit "%" is for a share of 1, whose range is given in points."""
    if not rounds:
        return ""
    median = statistics.median(rounds)
    if unit == "%":
        text = f"{median:.0%}"
    else:
        digits = 0 if median >= 100 else 1 if median >= 10 else 2
        text = f"{float(f'{median:.3g}'):,.{digits}f} {unit}".rstrip()
    spread = (max(rounds) - min(rounds)) / 2 / (1 if unit == "%" else median)
    return f"{text} ±{spread:.0%}" if len(rounds) > 1 else text


def ratio(value: float) -> str:
    return f"**{value:.2f}\N{MULTIPLICATION SIGN}**"


def table(labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yields a Markdown table, whose first columns have labels and the rest figures."""
    yield f"| {' | '.join([*labels, *figures])} |"
    yield "|" + "---|" * len(labels) + "--:|" * len(figures)
    yield from (f"| {' | '.join(row)} |" for row in rows)
