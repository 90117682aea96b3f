"""Keeps compiled kernels on disk by their specs, so that a second compile need not lower them.

A key is the pickle that a worker would compile, with the toolchain and dynvm's own source. A user's operator is in
that pickle as its IR. A spec that names any other code than dynvm's has no key.
"""

import pickle

from dynvm.compiler.lowering import pickling
from dynvm.compiler.lowering.launches import LaunchSpec
from dynvm.compiler.lowering.prologues import Compiled
from dynvm.compiler.lowering.workers import compile_all
from dynvm.compiler.target import Target
from dynvm.system import cache


def compile_cached(specs: list[LaunchSpec], target: Target) -> list[Compiled]:
    keys = {spec: _key_of(spec, target) for spec in specs}
    known = {spec: found for spec, key in keys.items() if key and (found := _read(key))}
    missing = [spec for spec in specs if spec not in known]
    for spec, compiled in zip(missing, compile_all(missing, target)):
        known[spec] = compiled
        if key := keys[spec]:
            cache.write(key, pickling.dumps(compiled))
    return [known[spec] for spec in specs]


def _key_of(spec: LaunchSpec, target: Target) -> str | None:
    try:
        pickled = pickling.dumps((spec, target), own_code_only=True)
    except pickle.PicklingError:
        return None
    return cache.digest("launch", cache.own_code(), target.toolchain(), pickled)


def _read(key: str) -> Compiled | None:
    entry = cache.read(key)
    found = entry and pickling.loads(entry)
    return found if isinstance(found, Compiled) else None
