"""Arrays and frames, which must keep the memory that they share, and not be copied to be saved."""

import functools
import importlib
import io
import mmap
import pickle
import sys
from typing import Any

from .base import Reducer, refuse, set_attributes

_SLICE_BYTES = 16 * 1024 * 1024


def root_of(array: Any) -> Any:
    while isinstance(array.base, sys.modules["numpy"].ndarray):
        array = array.base
    return array


def _is_plain(array: Any) -> bool:
    """Whether it is one dense block of memory that holds no pointers."""
    is_dense = array.flags.forc or array.flags.owndata
    is_exact = type(array) is sys.modules["numpy"].ndarray
    return bool(is_exact and is_dense and array.nbytes and not array.dtype.hasobject)


def _reduce_array(array: Any) -> Any:
    """numpy itself would copy dates, and arrays whose axes are in an unusual order."""
    if isinstance(root_of(array).base, mmap.mmap):
        refuse(array)
    if not _is_plain(array):
        return None
    memory = pickle.PickleBuffer(array.ravel("K").view("u1"))
    return type(array), (array.shape, array.dtype, memory, 0, array.strides)


def reduce_view(view: Any) -> Any:
    if not (view.size and _is_plain(root := root_of(view))):
        return None
    offset = view.__array_interface__["data"][0] - root.__array_interface__["data"][0]
    return _make_view, (root, view.shape, view.dtype, offset, view.strides, view.flags.writeable)


def _make_view(root: Any, shape: Any, dtype: Any, offset: int, strides: Any, is_writable: bool) -> Any:
    view = type(root)(shape, dtype, root.ravel("K").view("u1"), offset, strides)
    view.flags.writeable &= is_writable
    return view


def _reduce_masked_array(array: Any) -> Any:
    """numpy would copy its data."""
    if type(array) is not sys.modules["numpy.ma"].MaskedArray:
        return None
    options = {"fill_value": array._fill_value, "hard_mask": array.hardmask}
    kind: Any = type(array)
    return functools.partial(kind, **options), (array.data, array._mask)


def _reduce_frame(frame: Any) -> Any:
    """pandas drops the attributes that the user has added."""
    added = {
        name: each for name, each in vars(frame).items() if name[0] != "_" and not hasattr(type(frame), name)
    }
    return (object.__new__, (type(frame),), frame.__getstate__() | added) if added else None


def _reduce_blocks(manager: Any) -> Any:
    """Frames share columns until one is written to. Restored ones would not know, and change together."""
    shared = [block.refs.has_reference() for block in manager.blocks]
    if not any(shared):
        return None
    twin = manager.copy(deep=False)
    for block, is_shared in zip(twin.blocks, shared, strict=True):
        if is_shared:  # `as_strided` copies nothing, but hides the root, so the data is written out again.
            numpy, values = sys.modules["numpy"], block.values
            is_array = type(values) is numpy.ndarray
            block.values = numpy.lib.stride_tricks.as_strided(values) if is_array else values.copy()
    return twin.__reduce_ex__(5)


def _reduce_arrow_column(column: Any) -> Any:
    """pandas would copy it, which pays only if it is made of slices: each is pickled with all its buffers."""
    if sum(chunk.get_total_buffer_size() for chunk in column._pa_array.chunks) > 2 * column.nbytes:
        return None
    return object.__new__, (type(column),), vars(column), None, None, set_attributes


def _reduce_polars_frame(frame: Any) -> Any:
    """In slices, since polars pickles a frame by making a copy of it."""
    if (count := int(frame.estimated_size()) // _SLICE_BYTES) < 2:
        return None
    return _join_slices, ([_Slice(part) for part in frame.iter_slices(frame.height // count + 1)],)


class _Slice:
    """Its bytes are pickled as a list's item, which unlike an argument is not kept alive by the memo."""

    def __init__(self, frame: Any = None) -> None:
        self.frame = frame

    def __reduce__(self) -> Any:
        return _Slice, (), None, iter([pickle.PickleBuffer(self.frame.serialize())])

    def append(self, data: Any) -> None:
        self.frame = importlib.import_module("polars").DataFrame.deserialize(io.BytesIO(data))


def _join_slices(slices: list[_Slice]) -> Any:
    return sys.modules["polars"].concat([each.frame for each in slices], rechunk=False)


REDUCERS: dict[str, Reducer] = {
    "numpy.ndarray": _reduce_array,
    "numpy.MaskedArray": _reduce_masked_array,
    "pandas.NDFrame": _reduce_frame,
    "pandas.BaseBlockManager": _reduce_blocks,
    "pandas.ArrowExtensionArray": _reduce_arrow_column,
    "polars.DataFrame": _reduce_polars_frame,
}
