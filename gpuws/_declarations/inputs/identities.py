"""Telling whether an object is the one that was seen before, without keeping it alive."""

import functools
import itertools
import weakref

from ..._process import identity, once


def serial_number(value: object) -> int:
    """An address alone could pass to the object's successor, so it serves only where a weak reference cannot."""
    numbers: dict[int, tuple[object, int]] = once("object numbers", dict)
    key = identity(value)
    if key not in numbers:
        try:
            watch = weakref.ref(value, functools.partial(numbers.pop, key))
        except TypeError:
            return key
        numbers[key] = (watch, next(once("object counter", itertools.count)))
    return numbers[key][1]
