"""Turns columns of text into the codes that `Categorical` takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxem.extras import require


def encode(frame: Any, levels: Mapping[Any, Sequence] | None = None) -> tuple[np.ndarray, dict[Any, list]]:
    """Codes (N, D) from 0, with NaN for a missing answer; and each column's levels, in the order of its codes.

    Args:
        frame: A pandas or polars DataFrame, or a dict of columns. It needs pandas.
        levels: The levels from an earlier call, to give new data the same columns and codes. By default they are a
            categorical column's own, or else the sorted values.

    Examples:
        >>> import jaxem
        >>> codes, levels = jaxem.encode({"pet": ["dog", "cat", None]})
        >>> codes.ravel().tolist(), levels, jaxem.Categorical(levels).n_categories
        ([1.0, 0.0, nan], {'pet': ['cat', 'dog']}, (2,))
    """
    pd = require("pandas", "pandas")
    if hasattr(frame, "to_pandas"):  # That method would need pyarrow.
        frame = {
            column.name: pd.Categorical(column.to_list(), column.dtype.categories.to_list())
            if type(column.dtype).__name__ == "Enum"
            else column.to_list()
            for column in frame
        }
    frame = pd.DataFrame(frame)
    if not frame.columns.is_unique:
        raise ValueError(f"Each column needs a name of its own, and {list(frame.columns)} repeats one.")
    if levels is None:
        levels = {name: pd.Categorical(values).categories.tolist() for name, values in frame.items()}
    if absent := [name for name in levels if name not in frame]:
        raise ValueError(f"The data lacks the columns {absent}.")
    codes = np.empty((len(frame), len(levels)), np.float32)
    for index, (name, own) in enumerate(levels.items()):
        found, missing = pd.Index(own).get_indexer(frame[name]), frame[name].isna().to_numpy()
        for row in np.flatnonzero((found < 0) & ~missing)[:1]:
            raise ValueError(
                f"Row {row}, column {name!r} holds {frame[name].iloc[row]!r}, which is not in {list(own)}."
            )
        codes[:, index] = np.where(missing, np.nan, found)
    return codes, {name: list(own) for name, own in levels.items()}
