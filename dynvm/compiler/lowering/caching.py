"""Keeps compiled kernels on disk by their specs, so that a second compile need not lower them.

A key is the pickle that a worker would compile, with the toolchain and dynvm's own source. A user's operator is in
that pickle as its IR. A spec that names any other code than dynvm's has no key.
"""

import functools
import pickle

from dynvm.compiler.lowering import pickling
from dynvm.compiler.lowering.launches import LaunchSpec
from dynvm.compiler.lowering.prologues import Compiled
from dynvm.compiler.lowering.workers import Pending, submit
from dynvm.compiler.target import Target
from dynvm.system import cache


def submit_uncached(specs: list[LaunchSpec], target: Target) -> Pending:
    """As `submit`, but the workers get only the specs that the cache lacks."""
    keys = {spec: _key_of(spec, target) for spec in specs}
    known = {spec: found for spec, key in keys.items() if key and (found := _read(key))}
    missing = [spec for spec in specs if spec not in known]
    pending = submit(missing, target)

    @functools.cache
    def finish() -> list[Compiled]:
        for spec, compiled in zip(missing, pending()):
            known[spec] = compiled
            if key := keys[spec]:
                cache.write(key, pickling.dumps(compiled))
        return [known[spec] for spec in specs]

    return finish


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
