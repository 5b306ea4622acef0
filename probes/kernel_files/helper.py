"""The process that reads kernel files for the agent. It ends when its standard input does.

It is started for every command, and stays beside the daemon, so it imports only what the interpreter has
built in: that way it takes 3 MiB and a few milliseconds.
"""

import _socket
import _thread
import marshal
import os
import sys
import time

_PIECE_BYTES = 16 << 10  # /proc/sys allocates the size that is asked for, and fails on a large one

Request = tuple[tuple[str, ...], int]  # paths, and the most bytes of each

_reading: dict[Request, tuple[float, str]] = {}  # each running request's start time and current path


def _read(path: str, limit: int) -> bytes | int:
    data = b""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOCTTY)
        try:
            while len(data) < limit and (piece := os.read(descriptor, min(_PIECE_BYTES, limit - len(data)))):
                data += piece
        finally:
            os.close(descriptor)
    except OSError as error:
        return error.errno or 0
    return data


def _answer(request: Request, stuck_after: float) -> list[bytes | int] | str:
    (paths, limit), now = request, time.monotonic()
    since, path = _reading.get(request, (now, ""))
    if now - since > stuck_after:  # a stuck read costs one thread, however often it is asked for
        return path
    contents: list[bytes | int] = []
    for path in paths:
        _reading[request] = since, path
        contents.append(_read(path, limit))
    _reading.pop(request, None)
    return contents


def _serve(descriptor: int, stuck_after: float) -> None:
    # An exception ends the thread and closes the connection, which is all that the agent needs to know.
    with open(descriptor, "rb") as requests, open(descriptor, "wb", closefd=False) as replies:
        while requests.peek(1):
            replies.write(marshal.dumps(_answer(marshal.load(requests), stuck_after)))
            replies.flush()


def main(stuck_after: float) -> None:
    control = _socket.socket(fileno=0)
    control.send(b".")
    while passed := control.recvmsg(1, _socket.CMSG_LEN(4))[1]:
        _thread.start_new_thread(_serve, (int.from_bytes(passed[0][2], sys.byteorder), stuck_after))
    os._exit(0)


if __name__ == "__main__":
    main(float(sys.argv[1]))
