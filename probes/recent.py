"""A time-limited cache for answers that are expensive to read and change without an event."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Recent:
    def __init__(self) -> None:
        self._answers: dict[str, tuple[object, float, Any]] = {}

    def get(
        self,
        name: str,
        about: object,
        read: Callable[[], T],
        lifetime: float,
        still_holds: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """The cached answer, unless it has expired, `about` differs or `still_holds` fails; else `read()`."""
        subject, expires, last = self._answers.get(name, (None, 0.0, None))
        answer: T = last
        if subject != about or expires <= time.monotonic() or not still_holds(answer):
            answer = read()
            self._answers[name] = about, time.monotonic() + lifetime, answer
        return answer

    def clear(self) -> None:
        self._answers = {}
