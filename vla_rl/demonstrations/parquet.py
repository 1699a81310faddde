"""Reads rows of Parquet files, one row group at a time."""

import bisect
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vla_rl.demonstrations.source import LayoutError, check_bytes, keep_open
from vla_rl.utils.limits import KIB, MIB

_KEPT_BYTES = 4 * MIB  # or two reads of any size, since one row group may hold a whole data set


class _File:
    def __init__(self, path: Path) -> None:
        self.parquet = pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True)
        groups = [self.parquet.metadata.row_group(group) for group in range(self.parquet.num_row_groups)]
        check_bytes(f"A row group of {path}", max((group.total_byte_size for group in groups), default=0))
        self.names: list[str] = self.parquet.schema_arrow.names
        self.starts = [0, *itertools.accumulate(group.num_rows for group in groups)]


class Tables:
    def __init__(self) -> None:
        self._open = keep_open(_File)
        self._kept: dict[object, list[np.ndarray]] = {}  # the numbers that were read last, and never images
        self._kept_bytes = 0

    def length(self, file: Path) -> int:
        return self._open(file).starts[-1]

    def names(self, file: Path) -> list[str]:
        return self._open(file).names

    def numbers(self, file: Path, start: int, stop: int, columns: tuple[str, ...]) -> list[np.ndarray]:
        """For each column, these rows as [rows, size]."""
        starts = self._open(file).starts
        if not 0 <= start < stop <= starts[-1]:
            raise ValueError(f"it has {starts[-1]} rows, and the metadata asks for {start} to {stop}")
        groups = range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, stop))
        key = (file, groups, columns)
        matrices = self._kept.pop(key, None)
        if matrices is None:
            table = self.read(file, columns, groups)
            matrices = [_matrix(table[column], column) for column in columns]
            self._kept_bytes += _size(matrices)
            while self._kept_bytes > _KEPT_BYTES and len(self._kept) > 1:
                self._kept_bytes -= _size(self._kept.pop(next(iter(self._kept))))
        self._kept[key] = matrices
        first = starts[groups[0]]
        return [matrix[start - first : stop - first] for matrix in matrices]

    def cells(self, file: Path, rows: Sequence[int], column: str) -> list[Any]:
        starts = self._open(file).starts
        cells = {}
        for group, inside in itertools.groupby(sorted(rows), lambda row: bisect.bisect(starts, row) - 1):
            values = self.read(file, [column], [group])[column]
            cells.update({row: values[row - starts[group]].as_py() for row in inside})
        return [cells[row] for row in rows]

    def read(self, file: Path, columns: Sequence[str], groups: Sequence[int] | None = None) -> pa.Table:
        """These row groups, or else all."""
        opened = self._open(file)
        if missing := [column for column in columns if column not in opened.names]:
            raise LayoutError(f"it has no column {', '.join(missing)}")
        groups = range(len(opened.starts) - 1) if groups is None else groups
        return opened.parquet.read_row_groups(list(groups), list(columns), use_threads=False)


def _size(matrices: list[np.ndarray]) -> int:
    return sum(matrix.nbytes + KIB // 4 for matrix in matrices)  # with the array's own overhead


def _matrix(column: pa.ChunkedArray, name: str) -> np.ndarray:
    values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if values.null_count:
        raise LayoutError(f"{name} has empty cells")
    while not pa.types.is_primitive(values.type):
        if not hasattr(values.type, "value_field"):
            raise LayoutError(f"{name} holds {values.type}, and not numbers")
        if not pa.types.is_fixed_size_list(values.type) and np.diff(values.offsets.to_numpy(), 2).any():
            raise LayoutError(f"the rows of {name} differ in length")
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(len(column), -1).copy()  # frees Arrow's larger buffer
