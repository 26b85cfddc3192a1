"""Dense matrices with the same columns, one above another, without a copy."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.blocks import LARGE_CELLS, SMALL_CELLS
from cvxcausal.linalg.features import Features, PartSparseFeatures, Selection, join_rows
from cvxcausal.linalg.operators import Integer


def stacked(blocks: Sequence[Features]) -> Features:
    """Like `join_rows`, except that large dense blocks stay where they are."""
    is_large = sum(block.n_stored for block in blocks) > len(blocks) * LARGE_CELLS
    if len(blocks) > 1 and is_large and all(block.is_dense for block in blocks):
        return StackedFeatures(blocks)
    return join_rows(blocks)


class StackedFeatures(Features):
    """The rows of each block in turn."""

    def __init__(self, blocks: Sequence[Features]) -> None:
        edges = np.cumsum([0, *(block.shape[0] for block in blocks)]).tolist()
        self._blocks, self._spans = blocks, [slice(*ends) for ends in pairwise(edges)]
        self.shape, self.n_stored = (edges[-1], blocks[0].shape[1]), edges[-1] * blocks[0].shape[1]

    def _each(self) -> Any:
        return zip(self._spans, self._blocks, strict=True)

    def matvec(self, x: Array) -> Array:
        return np.concatenate([block.matvec(x) for block in self._blocks])

    def rmatvec(self, w: Any) -> Array:
        return np.add.reduce([block.rmatvec(w[rows]) for rows, block in self._each()])

    def gram(self, w: Array) -> Array:
        return np.add.reduce([block.gram(w[rows]) for rows, block in self._each()])

    def squared(self) -> Features:
        return StackedFeatures([block.squared() for block in self._blocks])

    def row_norms(self, basis: Array) -> Array:
        return np.concatenate([block.row_norms(basis) for block in self._blocks])

    def column(self, j: Integer) -> Array:
        return np.concatenate([block.column(j) for block in self._blocks])

    def take_rows(self, index: Selection) -> Features:
        rows = np.arange(self.shape[0])[index]
        ordered = np.sort(rows)
        cuts = [ordered[slice(*ordered.searchsorted([at.start, at.stop]))] for at in self._spans]
        parts = zip(cuts, self._spans, self._blocks, strict=True)
        found = join_rows([block.take_rows(cut - at.start) for cut, at, block in parts])
        return found.take_rows(ordered.searchsorted(rows))

    def take_columns(self, index: Selection) -> Features:
        return StackedFeatures([block.take_columns(index) for block in self._blocks])

    def centred(self, centre: Array) -> Features:
        return StackedFeatures([block.centred(centre) for block in self._blocks])

    def scale_rows(self, v: Array) -> Features:
        return StackedFeatures([block.scale_rows(v[rows]) for rows, block in self._each()])

    def to_dense(self) -> Array:
        return join_rows(self._blocks).to_dense()

    def to_matrix(self) -> Array:
        return self.to_dense()

    def as_part_sparse(self) -> PartSparseFeatures:
        return join_rows(self._blocks).as_part_sparse()

    def sum_blocks(self, work: Callable[[slice, Features], Any], cells: int = SMALL_CELLS) -> Any:
        def within(span: slice, block: Features) -> Any:
            def shifted(rows: slice, part: Features) -> Any:
                top = span.start + (rows.start or 0)
                return work(slice(top, top + part.shape[0]), part)

            return block.sum_blocks(shifted, cells)

        return sum(within(span, block) for span, block in self._each())
