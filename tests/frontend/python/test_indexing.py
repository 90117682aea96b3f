import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dynvm import lang as dv
from tests.frontend.python.comparing import Table, machine
from tests.support import noise

UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}


def updated(x, index, how, value):
    x = x.copy()
    x.__setitem__(index, value) if how == "set" else UFUNCS[how].at(x, index, value)
    return x


def update(index, how, value):
    return f"x.at[{index}].{how}({value})", f"updated(x, np.s_[{index}], '{how}', {value})"


def test_slices_and_masks_at_every_size():
    indices = ["k:", ":k", "::-1", "k::-2", ":k:-1", "1:-1, ::k", "-k:10**30", "..., None, 1", "()", "x > 0", "[]"]
    indices += ["x[..., 0] > 0", ":, (x > 0).any((0, 2))", "..., [True, False]", "k > 0", "True, ..., 0"]
    cases = [f"x[{index}]" for index in indices] + ["tuple(x.T)"]
    cases += [update("x > 0", "set", "0"), update("x[..., 0] > 0", "add", "k"), update("x < 0", "set", "-x[x < 0]")]
    cases += [
        update("k::-2", "multiply", "[2, 3]"),
        update("...", "max", "0.5"),
        update(":, ::k, 1", "set", "x[:, ::k, 0]"),
    ]
    table = Table(cases, {"updated": updated}, x=dv.float32[None, None, 2], k=dv.int64[()])
    for shape, k in ((0, 3), 1), ((3, 0), -1), ((1, 1), 2), ((6, 5), -2), ((6, 5), 3), ((4, 2), -9):
        table.check(x=noise(*shape, 2), k=np.int64(k))


def test_integer_arrays():
    indices = ["i", "-1, i", "i, :, 0", "i[:, None], i", ":, i, i", "i, ..., i", "None, i, None, i", ":, i, ..., i"]
    indices += ["x.shape[0] - 1", "i.sum() % 2, :, [0, 1]", "i.astype('uint64') % 2", "[[0], [1]], 1:, (0, 1)"]
    cases = [f"x[{index}]" for index in indices] + ["x[xp.nonzero(x > 0)]"]
    cases += [update("i", how, "x[i] * 2") for how in ("set", *UFUNCS)]
    cases += [update("i, :, i", "add", "x[0, :, 0]"), update("1", "set", "np.ones((1, 1, 1, 2))")]
    cases += [("(x > 0).at[i].add(True)", "updated(x > 0, i, 'add', True)")]
    table = Table(cases, {"updated": updated}, x=dv.float32[None, None, 2], i=dv.int32[None])
    for shape, i in ((2, 2), []), ((3, 4), [1, -2, 1, 0, -1]):
        table.check(x=noise(*shape, 2), i=np.int32(i))


SHAPE = (3, 2, 4, 2)
limits = st.none() | st.integers(-5, 5)


@st.composite
def indices(draw):
    """An index that is valid for `SHAPE`. Its arrays have one or two entries on their last axis, so they broadcast."""
    parts, axis, skipped = [], 0, False
    for kind in draw(st.lists(st.sampled_from("int slice slice array array mask new flag rest".split()), max_size=5)):
        if kind in ("new", "flag"):
            parts.append(None if kind == "new" else True)
        elif kind == "rest" and not skipped:
            parts.append(...)
            axis, skipped = draw(st.integers(axis, len(SHAPE))), True
        elif axis < len(SHAPE):
            size, width = SHAPE[axis], 1
            if kind == "int":
                parts.append(draw(st.integers(-size, size - 1)))
            elif kind == "array":
                shape = draw(st.sampled_from([(), (1,), (2,), (3, 1), (3, 2)]))
                parts.append(np.asarray(noise(*shape, dtype=np.int64, seed=axis) % (2 * size) - size))
            elif kind == "mask":
                width = draw(st.integers(1, min(2, len(SHAPE) - axis)))
                mask = np.zeros(SHAPE[axis : axis + width], bool)
                mask.flat[draw(st.lists(st.integers(0, mask.size - 1), min_size=1, max_size=2))] = True
                parts.append(mask)
            else:
                parts.append(slice(draw(limits), draw(limits), draw(st.sampled_from([None, 2, -1, -3]))))
            axis += width
    return (*parts, *[slice(None)] * (len(SHAPE) - axis if skipped else 0))


@settings(max_examples=20, phases=[Phase.generate])  # shrinking would compile hundreds of times
@given(st.lists(indices(), min_size=3, max_size=3), st.sampled_from(["set", *UFUNCS]))
def test_any_index_reads_and_updates_as_in_numpy(chosen, how):
    x = np.arange(np.prod(SHAPE)).reshape(SHAPE)
    values = [noise(*x[index].shape, dtype=np.int64) for index in chosen]
    vm = machine(
        lambda x: [y for at, value in zip(chosen, values) for y in (x[at], getattr(x.at[at], how)(value))],
        x=dv.int64[None, 2, None, None],
    )
    results = vm(x)
    for index, value, read, written in zip(chosen, values, results[::2], results[1::2]):
        np.testing.assert_array_equal(read, x[index], strict=True)
        np.testing.assert_array_equal(written, updated(x, index, how, value), strict=True)
