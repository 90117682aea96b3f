"""Turns strings and maps into tensors on their way into a run, and back on their way out.

A string becomes its code (`ir/vocabulary.py`). Those that the model lacks get the codes after its own, in a dict that
belongs to one call, so threads share nothing that changes. A map becomes the vector of its values (`ir/maps.py`).
"""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from dynvm.bytecode.program import Entry, Spec
from dynvm.errors import DynvmError, InputError
from dynvm.ir.dtypes import BY_NAME, string
from dynvm.ir.maps import MapLayout
from dynvm.ir.objects import BoxType, ListType, ObjectType
from dynvm.ir.vocabulary import text_of
from dynvm.vm import feeds
from dynvm.vm.device_arrays import DeviceArray
from dynvm.vm.runtime import runtime

Unknown: TypeAlias = dict[str, int]  # the codes that one call has given to strings which the model lacks
_Encoder: TypeAlias = Callable[[object, Unknown], object]
_Decoder: TypeAlias = Callable[[Any, Unknown], object]

_CODE = string.storage.numpy
_KEY_CLASSES = {"int64": (int, numbers.Integral), "string": (str,)}  # The first is the quicker to test for.


class Translator:
    """For an entry that `is_translated`."""

    def __init__(self, entry: Entry) -> None:
        self._fill_codes = runtime().coder({text: code for code, text in enumerate(entry.vocabulary)})
        self._texts = np.array(entry.vocabulary, object)
        self._encoders = {spec.name: self._encoder(spec) for spec in entry.inputs if spec.is_translated}
        self._decoders = {at: self._decoder(spec) for at, spec in enumerate(entry.outputs) if spec.is_translated}

    def encode(self, feed: Mapping[str, object], unknown: Unknown) -> Mapping[str, object]:
        """Only strings and maps are checked here. All else that is wrong with the feed is left for `feeds` to find."""
        if not self._encoders or not isinstance(feed, Mapping):
            return feed
        encoded = dict(feed)
        for name, encoder in self._encoders.items():
            if name in encoded:
                try:
                    encoded[name] = encoder(encoded[name], unknown)
                except DynvmError as error:
                    raise type(error)(f"input {name!r} {error}") from None
        return encoded

    def decode(self, outputs: list[Any], unknown: Unknown) -> list[Any]:
        for position, decoder in self._decoders.items():
            outputs[position] = decoder(outputs[position], unknown)
        return outputs

    def _encoder(self, spec: Spec) -> _Encoder:
        if spec.map is None:
            return functools.partial(self._encode_strings, spec.type)
        positions = {key: position for position, key in enumerate(spec.map.keys or ())}
        return functools.partial(self._encode_map, spec.map, positions, BoxType(BY_NAME[str(spec.dtype)], (None,)))

    def _decoder(self, spec: Spec) -> _Decoder:
        if spec.map is None:
            return self._decode_strings
        keys = spec.map.keys or ()
        zip_rows = runtime().zipper(dict.fromkeys(sorted(keys)), keys)  # ONNX Runtime's dicts are in order of key.
        return lambda matrix, unknown: zip_rows(_on_host(matrix))

    def _encode_strings(self, kind: ObjectType, given: object, unknown: Unknown) -> object:
        if isinstance(kind, ListType):
            if kind.optional:
                return None if given is None else self._encode_strings(kind.item, given, unknown)
            if not isinstance(given, list | tuple):
                return given
            return [self._encode_strings(kind.item, item, unknown) for item in given]
        array = _as_strings(given)
        items = array.ravel().tolist()
        if array.dtype.kind == "S":
            items = list(map(text_of, items))
        codes = np.empty(array.shape, string.numpy)
        self._fill_codes((items, unknown, codes))
        return codes

    def _decode_strings(self, value: Any, unknown: Unknown) -> object:
        if value is None or isinstance(value, list):
            return value and [self._decode_strings(item, unknown) for item in value]
        codes = _on_host(value).ravel().view(_CODE)
        texts = self._texts.take(codes, mode="clip")
        if unknown:
            is_unknown = codes >= len(self._texts)
            texts[is_unknown] = np.array(list(unknown), object)[codes[is_unknown] - len(self._texts)]
        return texts.reshape(value.shape)

    def _encode_map(
        self, layout: MapLayout, positions: dict[int | str, int], kind: BoxType, given: object, unknown: Unknown
    ) -> np.ndarray:
        if not isinstance(given, Mapping):
            raise InputError(f"is a map, so it must be a dict, not {type(given).__name__}")
        if strays := [key for key in given if not isinstance(key, _KEY_CLASSES[layout.key_dtype])]:
            raise InputError(f"has the key {strays[0]!r}, but its keys must be {layout.key_dtype}")
        keys = sorted(given) if layout.keys is None else [key for key in given if key in positions]
        listed = [given[key] for key in keys]
        encoded = self._encode_strings(kind, listed, unknown) if kind.dtype is string else listed
        values = feeds.as_array(encoded, kind, None)
        if layout.keys is None:
            return values
        dense = np.zeros(len(positions), values.dtype)
        dense[[positions[key] for key in keys]] = values
        return dense


def translator_for(entry: Entry) -> Translator | None:
    return Translator(entry) if entry.is_translated else None


def _as_strings(given: object) -> np.ndarray:
    """An array of bytes, of text or of objects. As in ONNX Runtime, any object stands for what `str` makes of it."""
    if type(given) is np.ndarray and given.dtype.kind == "O":
        return given
    try:
        array = np.array(given, object) if isinstance(given, list | tuple) else np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot be read as an array: {error}") from None
    if isinstance(given, list | tuple) and any(isinstance(item, list | tuple | np.ndarray) for item in array.flat):
        raise InputError("cannot be read as an array: its rows differ in length")
    if array.dtype.kind not in "OSUT":
        raise InputError(f"is {array.dtype}, but must be strings\n  hint: use .astype(str)")
    if not array.ndim and array.dtype.kind == "O" and not isinstance(given, np.ndarray):
        raise InputError(f"is {type(given).__name__}, but must be an array or a list of strings")
    return array


def _on_host(array: np.ndarray | DeviceArray) -> np.ndarray:
    return array.numpy() if isinstance(array, DeviceArray) else array
