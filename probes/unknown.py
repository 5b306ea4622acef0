"""Three reasons for having no value. None of them means false or fine, so none has a truth value."""

from __future__ import annotations

import errno
import os
from typing import NoReturn

from msgspec import Struct

# ENODEV is what sysfs says of a file whose device or module is being removed.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENODEV, errno.ENAMETOOLONG)


class Unknown(Struct, frozen=True):
    why: str = ""

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self!r} is neither true nor false")


class NotRead(Unknown, frozen=True):
    """No answer has come yet. What was published before stays as it is."""


class Unreadable(Unknown, frozen=True):
    """The file exists, and reading it failed."""


class Unsupported(Unknown, frozen=True):
    """This kernel, driver or card does not have it."""


def from_errno(code: int | None) -> Unreadable | Unsupported:
    return Unsupported() if code in _ABSENT else Unreadable(os.strerror(code or errno.EIO))
