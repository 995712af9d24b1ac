"""How a hook follows an engine's signature from release to release."""

import dataclasses
import functools
import logging

import pytest
from plugin_support import THEIRS, fresh_report, warnings_in  # noqa: F401

from aiter_lite.integrations.engine import hooks, report
from aiter_lite.integrations.engine.hooks import DeclinedError, Hook


def ours(x, k, scale=1):
    if k < 0:
        raise DeclinedError("k is negative")
    return x, k, scale


def hooked(theirs, function=ours, **fields):
    call = hooks.bind(Hook("sum", "engine", "f", function, **fields), theirs)
    return call and functools.partial(call, theirs)


@pytest.mark.parametrize(
    ("theirs", "arguments", "expected"),
    [
        (lambda x, k, scale=1: THEIRS, (1, 2, 3), (1, 2, 3)),
        (lambda k, x, scale=1: THEIRS, (1, 2), (2, 1, 1)),
        (lambda x, k: THEIRS, (1, 2), (1, 2, 1)),
        (lambda x, k, scale=5: THEIRS, (1, 2), (1, 2, 5)),
        (lambda x, k, new=None, scale=1: THEIRS, (1, 2, None, 3), (1, 2, 3)),
        (lambda x, k, new="a", **more: THEIRS, (1, 2, "A".lower()), (1, 2, 1)),
    ],
    ids=["the same", "reordered", "one gone", "another default", "one more", "an equal value"],
)
def test_arguments_are_matched_by_name(theirs, arguments, expected, caplog):
    assert hooked(theirs)(*arguments) == expected
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("more", "named", "cause"),
    [
        ((7,), {}, "new is not supported"),
        ((), {"other": None}, "other is not supported"),
        ((0, 0), {}, "it has arguments without a name"),
    ],
)
def test_only_a_call_that_sets_a_new_parameter_goes_to_the_engine(more, named, cause, caplog):
    function = hooked(lambda x, k, new=0, *rest, **others: THEIRS)
    assert [function(1, 2, *more, **named) for _ in range(2)] == [THEIRS] * 2
    assert function(1, k=2) == (1, 2, 1)
    assert warnings_in(caplog) == [f"aiter_lite passes calls like this one on to engine.f: {cause}"]


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        (lambda x, k, new: THEIRS, "engine.f also takes new"),
        (lambda x, n=1: THEIRS, "engine.f does not take k"),
        (lambda *args, **kwargs: THEIRS, "engine.f does not take x, k"),
        (None, "there is no engine.f"),
        (len, "there is no engine.f"),
    ],
)
def test_a_function_that_does_not_fit_is_left_in_place(theirs, cause, caplog):
    caplog.set_level(logging.INFO, "vllm")
    assert hooked(theirs) is None
    report.announce()
    assert caplog.messages[0] == f"aiter_lite leaves engine.f in place: {cause}"
    assert f"; sum ({cause}); " in caplog.messages[1]


def test_a_declined_step_is_explained_at_start_up_and_reported_once_it_is_served(caplog):
    caplog.set_level(logging.INFO, "vllm")
    function = hooked(lambda x, k: THEIRS)
    assert function(1, -1) == THEIRS
    report.announce()
    assert [function(1, 2) for _ in range(2)] == [(1, 2, 1)] * 2
    line, later = caplog.messages
    assert line.startswith("aiter_lite serves nothing. ")
    assert ("; sum (k is negative); " in line, later) == (True, "aiter_lite serves sum too")


@pytest.mark.parametrize("after", [False, True])
def test_an_observer_leaves_the_result_to_the_engine(after):
    calls = []
    function = hooked(lambda x, new: calls.append(new) or THEIRS, lambda x: calls.append(x), observes=True, after=after)
    assert (function("ours", "theirs"), calls) == (THEIRS, ["theirs", "ours"] if after else ["ours", "theirs"])


def test_an_error_of_the_engine_is_not_taken_for_a_refusal(caplog):
    with pytest.raises(ValueError, match="invalid literal"):
        hooked(lambda x, k: int(x))("a", -1)
    assert warnings_in(caplog) == []


def test_an_option_that_a_later_release_adds_to_an_object_must_be_at_its_default():
    config = dataclasses.make_dataclass("Config", ["k", ("new", float, 1.0)])
    hooks.require_defaults(config(8), {"k"})
    with pytest.raises(DeclinedError, match="Config has new"):
        hooks.require_defaults(config(8, 2.0), {"k"})
