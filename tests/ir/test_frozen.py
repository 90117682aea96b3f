import copy
import pickle

import pytest

from dynvm.ir.frozen import Frozen


class Pair(Frozen, hidden=("note",)):
    first: int
    second: int = 2
    note: str = ""


class Twin(Frozen):
    first: int
    second: int = 2
    note: str = ""


class Unique(Frozen, eq=False):
    first: int


def test_instances_are_equal_if_their_classes_and_fields_are():
    assert len({Pair(1), Pair(1, 2, ""), Pair(second=2, first=1), copy.deepcopy(Pair(1))}) == 1
    assert len({Pair(1), Pair(1, 3), Pair(1, note="a"), Twin(1), (1, 2, ""), Unique(1), Unique(1)}) == 7
    assert pickle.loads(pickle.dumps(Pair(1, 3))) == Pair(1).replace(second=3)


def test_fields_keep_their_order():
    pair = Pair(note="a", first=1)
    assert repr(pair) == "Pair(first=1, second=2)"
    assert list(pair.as_dict().items()) == [("first", 1), ("second", 2), ("note", "a")]


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2, "", 4), {}), ((1,), {"first": 1}), ((1, 2, ""), {"fourth": 4})]
)
def test_arguments_must_fit_the_fields(args, kwargs):
    with pytest.raises(TypeError, match="Pair takes"):
        Pair(*args, **kwargs)


def test_fields_cannot_be_changed():
    with pytest.raises(AttributeError, match="Pair is frozen"):
        Pair(1).first = 2
