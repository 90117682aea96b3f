"""Notices any write to a weight, without reading the weight at each call.

A tensor's version counter misses writes through `.data` and NumPy. So its storage is marked copy-on-write instead,
with no second owner: PyTorch drops that mark, and copies nothing, whenever it hands out a pointer that can be written
through. Some operators take such a pointer only to read, so a digest of the bytes then tells whether they did change.

The mark cannot see a pointer that was handed out before. So a storage is watched only if PyTorch allocated it and no
other tensor or array shares it.
"""

import weakref
from collections.abc import Sequence

import torch
import xxhash

Fingerprint = tuple[int, int]  # the digest of a tensor's storage, and where in that it starts

_OWNERS = 2  # of a storage that is not shared: its tensor, and its own Python object
_is_marked = torch._C._is_cow_tensor
_digests: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_changes = 0  # how many new digests there have been. A storage that is marked again would otherwise look untouched.


def can_watch(tensor: torch.Tensor) -> bool:
    if _is_watched(tensor):
        return True
    if torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > _OWNERS:
        return False
    _digests.pop(tensor.untyped_storage(), None)
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # The memory is NumPy's, a mapped file's, or shared between processes.
        return False
    return True


def _is_watched(tensor: torch.Tensor) -> bool:
    return _is_marked(tensor) and tensor.untyped_storage() in _digests


def _fingerprint(tensor: torch.Tensor) -> Fingerprint:
    global _changes
    storage = tensor.untyped_storage()
    if not _is_watched(tensor):
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        _digests[storage] = xxhash.xxh3_128_intdigest(whole.cpu().numpy())
        _changes += 1
        torch._lazy_clone(whole)
    return _digests[storage], tensor.storage_offset()


class Snapshot:
    """What some tensors hold now. Each must have passed `can_watch`."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.fingerprints = list(map(_fingerprint, tensors))
        self._changes = _changes

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        """For tensors at the same addresses. If it is not, they may still hold the same."""
        return self._changes == _changes and all(map(_is_marked, tensors))
