import time


def eventually(check, seconds=20.0, interval=0.05):
    """Returns `check()` once it is true and raises no AssertionError. `seconds` guards against a hang."""
    give_up = time.monotonic() + seconds
    while True:
        try:
            if result := check():
                return result
            failure = AssertionError(f"still {result!r} after {seconds:g} s")
        except AssertionError as error:
            failure = error
        if time.monotonic() > give_up:
            raise failure
        time.sleep(interval)


def becomes(read, expected, seconds=20.0, interval=0.05):
    def check():
        actual = read()
        assert actual == expected, f"{actual!r} never became {expected!r}"
        return True

    eventually(check, seconds, interval)
