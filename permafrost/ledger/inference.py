"""Totals and rates from a random sample of clusters, with their uncertainty.

A total is a regression estimate. Its variance is the sandwich of the clusters' residuals, each
enlarged by its leverage (HC3). The degrees of freedom fall as a few clusters come to carry the
variance, which widens the interval when spend has a heavy tail.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import NormalDist
from typing import NamedTuple

Vector = Sequence[float]

_Z = NormalDist().inv_cdf(0.975)
_RIDGE = 1e-9  # for a covariate that is all zero, or a copy of another
_MAX_LEVERAGE = 0.99
# No event in n trials allows a rate of 3/n, which is this many events of standard error.
_UNSEEN_EVENTS = 1.5


class Unit(NamedTuple):
    """It stands for `weight` like it. The first of `covariates` is its size, and is positive."""

    cluster: Hashable
    weight: float
    covariates: Vector
    outcome: float


class Estimate(NamedTuple):
    """`errors` holds what each cluster adds to the error, and `more` is any further variance."""

    value: float
    errors: Vector
    more: float = 0.0

    @property
    def margin(self) -> float:
        """Half the width of the 95% interval."""
        squares = [error * error for error in self.errors]
        variance, fourth = sum(squares) + self.more, sum(s * s for s in squares)
        unseen = max(squares, default=0)  # a sample of a long tail usually lacks its worst
        return _student(variance**2 / fourth if fourth else math.inf) * math.sqrt(variance + unseen)

    def minus(self, other: "Estimate") -> "Estimate":
        errors = [*self.errors, *other.errors]
        return Estimate(self.value - other.value, errors, self.more + other.more)


def predicted_total(sample: Sequence[Unit], target: Vector) -> Estimate:
    """What the outcomes add up to, over other units whose covariates add up to `target`."""
    value, parts = _fitted(sample, target)
    # The other units scatter too, about as the sample does.
    scatter = sum(abs(factor) * residual**2 for _, factor, residual in parts)
    return Estimate(value, _by_cluster(parts), scatter)


def rate(sample: Sequence[Unit]) -> Estimate:
    """Events per trial, where a unit's outcome counts events and its one covariate trials."""
    value, parts = _fitted(sample, [1.0])
    trials = sum(unit.covariates[0] for unit in sample)
    return Estimate(value, _by_cluster(parts), (_UNSEEN_EVENTS / trials) ** 2)


_Parts = list[tuple[Hashable, float, float]]  # each unit's cluster, factor and residual


def _fitted(sample: Sequence[Unit], target: Vector) -> tuple[float, _Parts]:
    """Least squares through the origin, with a variance in proportion to a unit's size."""
    axes = range(len(target))
    weighted = [[u.weight / u.covariates[0] * x for x in u.covariates] for u in sample]
    pairs = list(zip(weighted, sample, strict=True))
    inverse = _inverted(
        [[sum(w[i] * u.covariates[j] for w, u in pairs) for j in axes] for i in axes]
    )
    slopes = _times(inverse, [sum(w[i] * u.outcome for w, u in pairs) for i in axes])
    towards, parts = _times(inverse, target), _Parts()
    for w, unit in pairs:
        leverage = min(_MAX_LEVERAGE, _dot(w, _times(inverse, unit.covariates)))
        residual = (unit.outcome - _dot(slopes, unit.covariates)) / (1 - leverage)
        parts.append((unit.cluster, _dot(w, towards), residual))
    return _dot(slopes, target), parts


def _by_cluster(parts: _Parts) -> list[float]:
    errors: dict[Hashable, float] = defaultdict(float)
    for cluster, factor, residual in parts:
        errors[cluster] += factor * residual
    return list(errors.values())


def _inverted(matrix: list[list[float]]) -> list[list[float]]:
    """By Gauss-Jordan, which needs no pivoting on a positive definite matrix."""
    size = len(matrix)
    rows = [row + [float(i == j) for j in range(size)] for i, row in enumerate(matrix)]
    for i in range(size):
        rows[i][i] = rows[i][i] * (1 + _RIDGE) or 1.0
    for i in range(size):
        pivot = [x / rows[i][i] for x in rows[i]]
        rows = [[x - row[i] * p for x, p in zip(row, pivot, strict=True)] for row in rows]
        rows[i] = pivot
    return [row[size:] for row in rows]


def _times(matrix: Sequence[Vector], vector: Vector) -> list[float]:
    return [_dot(row, vector) for row in matrix]


def _dot(one: Vector, other: Vector) -> float:
    return sum([a * b for a, b in zip(one, other, strict=True)])


def _student(freedom: float) -> float:
    """The 97.5th percentile of Student's t, by Fisher's series. It is within 1% from 3 up."""
    n, z = max(3.0, freedom), _Z
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / n**power for power, term in enumerate(terms, 1))
