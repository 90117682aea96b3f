"""Random programs that mix control flow, closures, records and updates, run by dynvm and by plain Python."""

import random
import types
from collections.abc import Callable

import numpy as np
import pytest

from dynvm import lang as dv
from tests.frontend.python.models import machine

Row = dv.int64[None]


class Item(dv.Record):
    pass


class Plain(Item):
    row: Row


class Delayed(Item):
    change: Callable[[Row], Row]
    count: int


@dv.function
def again(count: int, step: Callable[[Row], Row], x: Row) -> Row:
    return dv.cond(count > 0, lambda: again(count - 1, step, step(x)), lambda: x)


def _for_loop(count, body, state):
    for i in range(count):
        state = body(i, state)
    return state


def _put(x, at, value):
    x = x.copy()
    x[at] = value
    return x


PYTHON = types.SimpleNamespace(
    cond=lambda holds, then, otherwise: then() if holds else otherwise(),
    loop=_for_loop,
    again=lambda count, step, x: _for_loop(count, lambda _, y: step(y), x),
    put=_put,
    join=np.concatenate,
    length=len,
)
DYNVM = types.SimpleNamespace(
    cond=dv.cond,
    loop=dv.for_loop,
    again=again,
    put=lambda x, at, value: x.at[at].set(value),
    join=dv.concatenate,
    length=lambda items: items.length,
)


def statements(on, seed, depth, state):
    """The state is two rows and a list, none of them empty, and an integer."""
    rng = random.Random(seed)
    for _ in range(3):
        state = statement(on, rng.randrange(14 if depth else 9), rng.random(), depth - 1, *state)
    return state


def statement(on, choice, seed, depth, a, b, items, k):
    state = a, b, items, k

    def inner(given, salt=0):
        return statements(on, seed + salt, depth, given)

    match choice:
        case 0:
            return b, a, items, (k + a.size) % 7
        case 1:
            return on.put(a, k % a.size, k), b, items, k
        case 2:
            return on.put(new := a + 1, 0, b[-1]), new if seed < 0.5 else b, items, k
        case 3:
            return on.put(new := b * 2 % 11, -1, k), b, items + [Plain(new)], k
        case 4:
            return on.join([a[a % 2 == 0], b[:2]])[:6], a[k % a.size :], items, k
        case 5:
            new = a + k
            items = items + [Delayed(lambda x: x + new.sum() % 5 + k, b.size)]
            return on.put(new, 0, 3), b, items, k
        case 6 | 7:
            match items[k % on.length(items)] if choice == 6 else (items + [Plain(b)])[-1 - k % 2]:
                case Plain(row):
                    return on.put(row, 0, k), a, items, k + 1
                case Delayed(change, count):
                    return change(a), b, items, count
        case 8:
            return a, on.again(k % 3, lambda x: on.put(x + a[0], -1, k), b), items, k
        case 9 | 10:
            return on.cond(a.sum() % 2 == 0 if choice == 9 else k > 2, lambda: inner(state), lambda: inner(state, 1))
        case 11:
            return on.loop(k % 3, lambda i, s: inner((*s[:3], s[3] + i)), state)
        case 12:
            x, y, longer, count = on.loop(b.size % 3, lambda i, s: inner((s[0], a, *s[2:])), state)
            return x, on.join([y, a])[-5:], items if seed < 0.5 else longer, count
    return on.cond(a.size > b.size, lambda: state, lambda: inner((b, a, items, k)))


def check(seed):
    def program(on, a, b, items, k):
        a, b, items, k = statements(on, seed, 2, (a, b, items, k))
        return a, b, on.length(items), k

    @dv.function
    def model(a: Row, b: Row, items: list[Item], k: int):
        return program(DYNVM, a, b, items, k)

    rng = np.random.default_rng(seed)
    for k in range(8):
        a, b, c = (rng.integers(0, 9, rng.integers(1, 6)) for _ in range(3))
        found = machine(model)(a, b, [Plain(c)], k)
        np.testing.assert_equal(tuple(found), program(PYTHON, a, b, [Plain(c)], k))


@pytest.mark.parametrize("seed", [5, 7, 10, 11])
def test_a_random_program_agrees_with_python(seed):
    check(seed)
