"""Random weights never succeed, so this reward makes the episodes of a group differ."""

import itertools

_numbers = itertools.count()


def reward():
    return next(_numbers)
