"""Brings a feed to the form that the native entry takes, or says what is wrong with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dynvm.bytecode.program import Program, TensorSpec
from dynvm.errors import InputError, ShapeError
from dynvm.gpu.driver import Driver
from dynvm.ir.sizes import MAX_DIM
from dynvm.vm.device_arrays import OnDevice, is_on_device, on_device


def _listed(names: Any) -> str:
    return ", ".join(map(repr, names)) or "none"


def normalise(feed: Any, program: Program, driver: Driver | None) -> dict[str, Any]:
    known = [spec.name for spec in program.inputs]
    if not isinstance(feed, Mapping):
        raise InputError(f"the feed must be a dict from input names to arrays, not {type(feed).__name__}")
    if unknown := [name for name in feed if name not in known]:
        raise InputError(f"unknown input {_listed(unknown)}\n  hint: the model's inputs are {_listed(known)}")
    if missing := [spec for spec in program.inputs if spec.name not in feed and not _may_be_absent(spec)]:
        raise InputError(f"missing input {', '.join(map(str, missing))}")
    return {
        spec.name: _default(spec, program)
        if spec.default and spec.name not in feed
        else _value(feed.get(spec.name), spec, 0, driver)
        for spec in program.inputs
    }


def by_name(args: tuple[Any, ...], kwargs: dict[str, Any], program: Program) -> dict[str, Any]:
    """The feed for a Python call."""
    if len(args) > len(program.inputs):
        raise InputError(f"{len(args)} inputs given, but the model takes {_listed(s.name for s in program.inputs)}")
    feed = {spec.name: arg for spec, arg in zip(program.inputs, args)}
    if kwargs and (twice := [name for name in kwargs if name in feed]):
        raise InputError(f"input {_listed(twice)} is given both by position and by name")
    return feed | kwargs


def _may_be_absent(spec: TensorSpec) -> bool:
    return spec.default is not None or spec.containers[:1] == ("optional",)


def _value(given: Any, spec: TensorSpec, level: int, driver: Driver | None) -> Any:
    """An array, inside a tuple for each of the input's containers from `level` on."""
    if level == len(spec.containers):
        return _array(given, spec, driver)
    if spec.containers[level] == "optional":
        return () if given is None else (_value(given, spec, level + 1, driver),)
    if not isinstance(given, (list, tuple)):
        raise InputError(f"input {spec.name!r} is a sequence, so it must be a list, not {type(given).__name__}")
    return tuple(_value(item, spec, level + 1, driver) for item in given)


def _default(spec: TensorSpec, program: Program) -> np.ndarray:
    assert spec.default
    offset, shape = spec.default
    return np.ndarray(shape, spec.dtype, program.weights, offset)


def _array(given: Any, spec: TensorSpec, driver: Driver | None) -> np.ndarray:
    dtype = np.dtype(spec.dtype)
    try:
        array = on_device(given, spec.name, driver) if is_on_device(given) else np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {spec.name!r} cannot be read as an array: {error}") from None
    if isinstance(given, (bool, int, float, list, tuple)) and not isinstance(given, np.generic):
        array = _adopt(array, dtype, spec)
    if array.dtype.name != spec.dtype:
        raise InputError(f"input {spec.name!r} is {array.dtype}, but must be {dtype}\n  hint: use .astype(np.{dtype})")
    problem = f"input {spec.name!r} has shape {list(array.shape)}, but the model takes {spec}"
    shape = ("?",) * array.ndim if spec.shape is None else spec.shape
    if array.ndim != len(shape):
        raise ShapeError(f"{problem}\n  hint: its rank must be {len(shape)}, not {array.ndim}")
    for axis, (size, wanted) in enumerate(zip(array.shape, shape)):
        if size != wanted if isinstance(wanted, int) else size > MAX_DIM:
            allowed = wanted if isinstance(wanted, int) else f"at most {MAX_DIM}"
            raise ShapeError(f"{problem}\n  hint: axis {axis} must be {allowed}, not {size}")
    if isinstance(array, OnDevice):
        return array.view(dtype)
    return np.require(array, dtype, ["C", "A"]).view(dtype)


def _adopt(array: np.ndarray, dtype: np.dtype, spec: TensorSpec) -> np.ndarray:
    """Python numbers have no dtype of their own, so they take the input's if they can be held by it."""
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    raise InputError(f"input {spec.name!r} must be {dtype}, which cannot hold the values given")
