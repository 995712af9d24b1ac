import pytest
from platforms.other_device import CHECKERS, check_with
from support import is_untouched, refuses

from aiter_lite.core import dispatch


@pytest.fixture(params=CHECKERS)
def assert_refused(request, device, monkeypatch):
    """Tries changed arguments on first use, and again once the good ones have loaded the module."""
    check_with(request.param, monkeypatch)

    def check(function, make_arguments, change, exception, message):
        monkeypatch.setattr(dispatch, "loaded", {})
        for _ in range(2):
            given, outputs = make_arguments(device)
            with refuses(exception, message):
                function(**given | change(given))
            assert all(map(is_untouched, outputs))
            function(**given)

    return check
