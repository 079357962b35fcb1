"""Makes non-tensor columns with one cell for each row."""

from collections.abc import Sequence
from typing import Any

from rlguard.core import signals


def of_cells(cells: Sequence[Any]) -> Any:
    import numpy as np

    return np.fromiter(cells, object, len(cells))


def unstackable(columns: dict[str, Sequence[Any]], dtype: type | None = object) -> dict[str, list[tuple[int, ...]]]:
    """Return the columns that numpy refuses to make an array of, with the shapes of their cells."""
    import numpy as np

    refused = {}
    for key, cells in columns.items():
        try:
            np.array(cells, dtype=dtype)
        except ValueError as error:
            signals.pass_on(error)
            refused[key] = [getattr(cell, "shape", (len(cell),) if hasattr(cell, "__len__") else ()) for cell in cells]
    return refused
