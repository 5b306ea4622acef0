from fnmatch import fnmatchcase

from hypothesis import given, settings
from hypothesis import strategies as st

from probes.globs import matches, matching

TEXTS = st.lists(st.text("ab*?[]!", max_size=4), max_size=4)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(TEXTS, TEXTS)
def test_the_shortcuts_agree_with_fnmatch(names, patterns):
    expected = [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
    assert matching(names, patterns) == [name for name in names if matches(name, patterns)] == expected
