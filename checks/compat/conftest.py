import os

import pytest

from checks.compat.trees import RELEASED_COMMIT, release_is_in_clone

_NOTHING_COMPARED = (
    f"NOTHING WAS COMPARED: the released commit, {RELEASED_COMMIT[:7]}, is not in this clone. "
    f"Get it with `git fetch --unshallow` or `git fetch origin {RELEASED_COMMIT}`."
)


def pytest_collection():
    if not release_is_in_clone():
        pytest.exit(_NOTHING_COMPARED, returncode=0 if os.environ.get("COMPAT_OPTIONAL") else 1)
