"""Tree ensembles. The trees are data, so a kernel's code does not grow with them.

The votes for a target are combined one by one in the order of the trees, as ONNX Runtime does on one thread. A random
forest's classes often tie, and any other order could round them apart and change a label.
"""

import attrs
import numpy as np

from dynvm.errors import ModelError
from dynvm.hybrid.intrinsics import bitcast, cast, parallel
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, float32, float64, int32, int64, string
from dynvm.ir.exprs import Expr, Integer
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, constant
from dynvm.ops.classic.features import as_samples
from dynvm.ops.classic.forests import Forest, Votes
from dynvm.ops.classic.scores import best_label, binary_label, both_classes, numerals_like, transformed
from dynvm.ops.classic.tree_tables import COLUMN, FEATURE, IDENTITIES, LEAF, LIMIT, LINK, NAN_KEY, tree_tables
from dynvm.ops.primitive import Access, ScriptOp, common_dtype, operator
from dynvm.shape_funcs.symbolic import Operand

_TYPICAL_DEPTH = 8  # for a profile's estimate of the work


@script
def key_of(x: KernelTensor, columns: KernelTensor, row: Integer, column: Integer) -> Expr:
    """The key of a row in one of the columns, as `tree_tables` defines it."""
    value = x[row, int(columns[column, FEATURE])]
    signed = int32 if x.dtype is float32 else int64
    bits = bitcast(value, signed)
    sign = bits >> (signed.bits - 1)
    from_middle = ((bits & signed.highest) ^ sign) - sign
    key = bitcast(from_middle ^ signed.lowest, columns.dtype)
    return exprs.select(value != value, columns[column, NAN_KEY], key)


@operator
class TreeEnsemble(ScriptOp):
    """For each row of `x` and each target, the votes of the leaves that it reaches, under "add", "min" or "max".

    The other inputs are constants from `tree_tables`, which has checked every index in them.
    """

    trees: int
    features: int
    targets: int
    combine: str

    @script
    def shape(self, x: Operand, *tables: Operand) -> Shape:
        assert x.shape[1] >= self.features, f"the trees read {self.features} features, but the input is {x.shape}"
        return x.shape[0], self.targets

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return out.shape[0] * self.trees * _TYPICAL_DEPTH

    @property
    def identity(self) -> float:
        return IDENTITIES[self.combine]

    def combined(self, score: Expr, weight: Expr) -> Expr:
        return exprs.op(self.combine, score, weight)

    @script
    def kernel(
        self,
        x: KernelTensor,
        columns: KernelTensor,
        nodes: KernelTensor,
        weights: KernelTensor,
        first_targets: KernelTensor,
        out: KernelTensor,
    ) -> None:
        for row in parallel(x.shape[0]):
            for target in range(self.targets):
                out[row, target] = cast(self.identity, out.dtype)
            for tree in range(self.trees):
                node = tree
                while nodes[node, COLUMN] != LEAF:
                    key = key_of(x, columns, row, int(nodes[node, COLUMN]))
                    node = int(nodes[node, LINK]) - int(key < nodes[node, LIMIT])
                leaf = int(nodes[node, LIMIT])
                first = int(first_targets[leaf])
                for j in range(weights.shape[1]):
                    out[row, first + j] = self.combined(out[row, first + j], weights[leaf, j])


def combine_votes(x: Tensor, forest: Forest, combine: str = "add") -> Tensor:
    """For a matrix of floats. A target that gets no vote has the identity of `combine`."""
    tables = tree_tables(forest, np.dtype(x.dtype.numpy), combine)
    op = TreeEnsemble(forest.roots.size, forest.feature_count, forest.target_count, combine)
    return apply(op, x, *map(constant, (tables.columns, tables.nodes, tables.weights, tables.first_targets)))


def _as_floats(x: Tensor, forest: Forest) -> Tensor:
    """The rows of `x`, as doubles if they or the thresholds are."""
    common_dtype("a tree ensemble", x, kinds=ew.NUMBERS)
    dtype: DType = float64 if x.dtype is float64 or forest.splits.thresholds.dtype == np.float64 else float32
    return ew.cast(as_samples(x), dtype)


def _scores_and_presence(x: Tensor, forest: Forest, combine: str) -> tuple[Tensor, Tensor]:
    """The combined votes, and whether each target got any. If that is in doubt, each has a twin that records it."""
    if forest.always_votes():
        return combine_votes(x, forest, combine), constant(np.ones((1, forest.target_count), bool))
    votes = forest.votes
    with_twins = Votes(
        np.tile(votes.leaves, 2),
        np.concatenate([2 * votes.targets, 2 * votes.targets + 1]),
        np.concatenate([votes.weights, np.ones_like(votes.weights)]),
    )
    both = combine_votes(x, attrs.evolve(forest, votes=with_twins, target_count=2 * forest.target_count), combine)
    scores, twins = (views.window(both, {1: (first, 2, forest.target_count)}) for first in (0, 1))
    return scores, ew.bit_not(ew.equal(twins, IDENTITIES[combine]))


def _plus_base(scores: Tensor, base: np.ndarray) -> Tensor:
    return ew.add(scores, constant(base, scores.dtype)) if base.size else scores


def regress(x: Tensor, forest: Forest, aggregate: str, base: np.ndarray, transform: str) -> Tensor:
    """`aggregate` is "add", "mean", "min" or "max". `base` is empty, or has a number to add to each target."""
    if base.size not in (0, forest.target_count):
        raise ModelError(f"there are {base.size} base values for {forest.target_count} targets")
    x = _as_floats(x, forest)
    if aggregate in ("min", "max"):
        scores, has_vote = _scores_and_presence(x, forest, aggregate)
        scores = ew.where(has_vote, scores, 0)
    else:
        scores = combine_votes(x, forest)
        if aggregate == "mean":
            scores = ew.divide(scores, forest.roots.size)
    return transformed(_plus_base(scores, base), transform)


def classify(x: Tensor, forest: Forest, labels: Tensor, base: np.ndarray, transform: str) -> tuple[Tensor, Tensor]:
    """Each row's label and scores. There is a label for each target."""
    x = _as_floats(x, forest)
    classes = forest.target_count
    if base.size > classes or (classes > 2 and base.size not in (0, classes)):
        raise ModelError(f"there are {base.size} base values for {classes} classes")
    if classes == 1:
        scores = _plus_base(combine_votes(x, forest), base)
        return binary_label(ew.less(0, scores), numerals_like(labels)), transformed(scores, transform)
    if classes == 2:
        return _classify_in_two(x, forest, labels, base, transform)
    if base.size:
        scores = candidates = _plus_base(combine_votes(x, forest), base)
    else:
        scores, has_vote = _scores_and_presence(x, forest, "add")
        candidates = scores if has_vote.data is not None else ew.where(has_vote, scores, -np.inf)
    return best_label(candidates, labels), transformed(scores, transform)


def _classify_in_two(
    x: Tensor, forest: Forest, labels: Tensor, base: np.ndarray, transform: str
) -> tuple[Tensor, Tensor]:
    """ONNX does not say how votes for two classes become a label and two scores. These are ONNX Runtime's rules."""
    voted_for = np.unique(forest.votes.targets).tolist()
    is_probability = len(voted_for) == 1 and not (forest.votes.weights < 0).any()
    boundary = 0.5 if is_probability else 0
    if voted_for == [0] and base.size < 2:
        # This is what exporters write: the votes for the first class are really the score of the second.
        score = _plus_base(combine_votes(x, attrs.evolve(forest, target_count=1)), base)
        return binary_label(ew.less(boundary, score), labels), both_classes(score, transform, is_probability)

    scores, has_vote = _scores_and_presence(x, forest, "add")
    first, second = views.split(scores, 1, (1, 1))
    second_has_vote = views.narrow(has_vote, 1, 1, 1)
    if base.size == 2:
        second = ew.add(first, float(base[1]))
        first = ew.where(second_has_vote, ew.negative(second), ew.add(first, float(base[0])))
    else:
        first = _plus_base(first, base)
    if len(voted_for) == 2 and labels.dtype is not string:
        labels = numerals_like(labels)
    label = binary_label(ew.less(boundary, ew.where(second_has_vote, second, first)), labels)
    scores = transformed(ew.where(has_vote, views.concat([first, second], 1), 0), transform)
    if base.size < 2 and has_vote.data is None and transform != "probit":
        scores = ew.where(second_has_vote, scores, both_classes(first, transform, is_probability))
    return label, scores
