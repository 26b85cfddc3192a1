"""Stand-ins for a Hessian: the matrix itself, or what the last few steps have shown of it."""

import copy
from abc import ABC, abstractmethod

import numpy as np
from scipy.linalg.lapack import dgesv, dpotrf, dtrtri

from cvxcausal.linalg.arrays import Array, Index

_MOST_SECANTS = 10
_BELOW_DIAGONAL = np.tri(_MOST_SECANTS, k=-1)


def solve_small(system: Array, right: Array) -> Array:
    """On a few unknowns, NumPy's own checks take several times as long as LAPACK."""
    return dgesv(system, right)[2]


def inverse_root(matrix: Array, most: float) -> Array | None:
    """A triangular ``R`` with ``R R' = inv(matrix)``, unless that has a trace of `most` or more."""
    root, failed = dpotrf(matrix)
    if failed:
        return None
    root = dtrtri(root, overwrite_c=True)[0]
    return root if np.vdot(root.T, root.T) < most else None


class Curvature(ABC):
    """A positive definite matrix ``B``, known through products and solves. It never changes."""

    @abstractmethod
    def matvec(self, x: Array) -> Array:
        """``B @ x``."""

    @abstractmethod
    def solve(self, right: Array, index: Index | None = None) -> Array:
        """Solve with ``B``, or with the rows and columns of it at `index`."""

    @abstractmethod
    def plus(self, diagonal: Array) -> "Curvature":
        """``B + diag(diagonal)``."""


class FullCurvature(Curvature):
    """A matrix that is stored."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix

    def matvec(self, x: Array) -> Array:
        return self.matrix @ x

    def solve(self, right: Array, index: Index | None = None) -> Array:
        whole = index is None or len(index) == len(self.matrix)
        return solve_small(self.matrix if whole else self.matrix[index][:, index], right)

    def plus(self, diagonal: Array) -> Curvature:
        return FullCurvature(self.matrix + np.diag(diagonal))


class SecantCurvature(Curvature):
    """Limited-memory BFGS in the compact form of Byrd, Nocedal and Schnabel (1994).

    ``B = diag(diagonal) - W' K^-1 W``, where ``W`` has two rows for each remembered step. Before
    any step it is the identity, which suits standardised terms.
    """

    def __init__(self, moves: Array, turns: Array) -> None:
        self.moves, self.turns = moves, turns
        self.unit = float(turns[-1] @ turns[-1] / (turns[-1] @ moves[-1])) if len(moves) else 1.0
        self.diagonal = np.full(moves.shape[1], self.unit)
        self.rows, count = np.concatenate([self.unit * moves, turns]), len(moves)
        self.middle = middle = np.zeros((2 * count, 2 * count))
        products = moves @ self.rows.T
        middle[:count, :count] = products[:, :count]
        middle[:count, count:] = products[:, count:] * _BELOW_DIAGONAL[:count, :count]
        middle[count:, :count] = middle[:count, count:].T
        middle[count:, count:] = -np.diag(products[:, count:].diagonal())

    @classmethod
    def identity(cls, size: int) -> "SecantCurvature":
        """The estimate before any step."""
        return cls(np.empty((0, size)), np.empty((0, size)))

    def after(self, move: Array, turn: Array) -> "SecantCurvature":
        """The estimate once a `move` has changed the gradient by `turn`."""
        if not (inner := float(move @ turn)) > 1e-10 * float(move @ move):
            return self
        # Steps of one size keep the small system well scaled.
        kept, size = slice(1 - _MOST_SECANTS, None), inner**0.5
        moves = np.concatenate([self.moves[kept], move[None] / size])
        return SecantCurvature(moves, np.concatenate([self.turns[kept], turn[None] / size]))

    def matvec(self, x: Array) -> Array:
        if not len(self.rows):
            return self.diagonal * x
        return self.diagonal * x - solve_small(self.middle, self.rows @ x) @ self.rows

    def solve(self, right: Array, index: Index | None = None) -> Array:
        at = slice(None) if index is None or len(index) == len(self.diagonal) else index
        rows, diagonal = self.rows[:, at], self.diagonal[at]
        if not len(rows):
            return right / diagonal
        scaled = rows / diagonal  # Woodbury's identity.
        small = solve_small(self.middle - scaled @ rows.T, scaled @ right)
        return right / diagonal + small @ scaled

    def root(self) -> tuple[float, Array, Array]:
        """``(a, Q, b)`` such that ``a I + Q diag(b) Q'`` is the square root of ``B``."""
        axes, size = np.linalg.qr(self.rows.T)[0], self.unit**0.5
        if not axes.size:
            return size, axes, np.zeros(0)
        inside = self.rows @ axes
        values, turn = np.linalg.eigh(inside.T @ solve_small(self.middle, inside))
        return size, axes @ turn, np.sqrt((self.unit - values).clip(0)) - size

    def plus(self, diagonal: Array) -> Curvature:
        other = copy.copy(self)
        other.diagonal = self.diagonal + diagonal
        return other
