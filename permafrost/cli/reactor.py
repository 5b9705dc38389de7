"""Runs a command's work under Twisted's reactor, which a process can do only once."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import click
from twisted.internet.defer import Deferred
from twisted.internet.task import react
from twisted.python.failure import Failure

T = TypeVar("T")


def run(work: Callable[[Any], Coroutine[Any, Any, T]]) -> T:
    results: list[Any] = []
    with suppress(SystemExit):
        react(lambda reactor: Deferred.fromCoroutine(work(reactor)).addBoth(results.append))
    if not results:
        raise click.Abort
    if isinstance(results[0], Failure):
        results[0].raiseException()
    result: T = results[0]
    return result
