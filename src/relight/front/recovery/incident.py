"""What is known about an engine's death, and what was done about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from relight.front.recovery.journal import Entry


class Work(NamedTuple):
    """One entry's part in a step: the positions from start up to end."""

    entry: Entry
    start: int
    end: int
    second_start: int | None = None  # where its part in a second step begins, which was launched before the first ended


def together(steps: Sequence[list[Work]]) -> list[Work]:
    """One piece of work for each entry. A fault on a GPU may surface a step late, so neither step can be cleared."""
    merged = {work.entry: work for work in steps[0]}
    for entry, start, end, _ in steps[1] if len(steps) > 1 else ():
        first = merged.get(entry)
        merged[entry] = (
            Work(entry, first.start, end, start) if first and first.end == start else Work(entry, start, end, start)
        )
    return list(merged.values())


@dataclass(frozen=True)
class Death:
    cause: str
    out_of_memory: bool = False
    killed: bool = False  # by someone else's SIGKILL, which is unlikely to be a request's doing
    refused: bool = False  # it declined to start, and the cause is written for the user
    operation: str | None = None
    stack: list[str] = field(default_factory=list)  # the innermost call first
    output: str = ""


@dataclass(frozen=True)
class Incident:
    generation: int
    death: Death
    batch: list[Work]
    held: list[Entry]  # all that the engine had, in the batch or not
    actions: list[str]
