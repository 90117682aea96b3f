"""Support vector machines as LIBSVM defines them, in float32. A classifier has a decision for each pair of classes."""

import attrs
import numpy as np

from dynvm.errors import ModelError
from dynvm.hybrid.intrinsics import allocate, cast, parallel
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import float32
from dynvm.ir.sizes import Shape
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, constant
from dynvm.ops.classic.features import as_samples
from dynvm.ops.classic.linear import affine, as_matrix
from dynvm.ops.classic.scores import best_label, binary_label, both_classes, transformed
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import ranked, shaped
from dynvm.ops.primitive import ScriptOp, operator
from dynvm.ops.reductions import reduce
from dynvm.shape_funcs.symbolic import Operand

# These are LIBSVM's. The iteration stops early, so they decide the third digit of a probability.
_LEAST_PROBABILITY = 1e-7
_MOST_ITERATIONS = 100
_TOLERANCE = 0.005


@attrs.frozen
class Similarity:
    """The machine's kernel function: "linear", "poly", "rbf" or "sigmoid"."""

    kind: str
    gamma: float = 0
    offset: float = 0
    degree: float = 0

    def between(self, x: Tensor, vectors: np.ndarray) -> Tensor:
        """A row for each sample of `x`, with an entry for each row of `vectors`."""
        x = ew.cast(as_samples(x, vectors.shape[1]), float32)
        if self.kind == "rbf":
            return ew.exp(ew.multiply(squared_distances(x, constant(vectors)), -self.gamma))
        products = matmul(x, constant(vectors.T))
        if self.kind == "linear":
            return products
        shifted = ew.add(ew.multiply(products, self.gamma), self.offset)
        return ew.tanh(shifted) if self.kind == "sigmoid" else ew.power(shifted, constant(self.degree, float32))


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Between each row of `a` and each row of `b`. It sums squared differences, since a matrix product would cancel."""
    _, features = ranked(a, "the first input", 2)
    b = shaped(b, "the second input", None, features)
    differences = ew.subtract(views.unsqueeze(a, [2]), views.transpose(b, (1, 0)))
    return reduce("add", ew.multiply(differences, differences), [1], keep=False)


@operator
class CouplePairs(ScriptOp):
    """Each class's probability, from the probability of `i` over `j` for each pair `i < j`, in that order.

    It is the second method of Wu, Lin and Weng (2004), which minimises a quadratic form one coordinate at a time.
    """

    classes: int

    @script
    def shape(self, pairs: Operand) -> Shape:
        assert 2 * pairs.shape[1] == self.classes * (self.classes - 1), f"{pairs.shape} lacks one entry for each pair"
        return pairs.shape[0], self.classes

    @script
    def kernel(self, pairs: KernelTensor, out: KernelTensor) -> None:
        count = self.classes
        for row in parallel(out.shape[0]):
            form = allocate((count, count), out.dtype)
            gradient = allocate((count,), out.dtype)
            estimate = allocate((count,), out.dtype)
            self.fill_form(pairs[row], form)
            for i in range(count):
                estimate[i] = cast(1 / count, out.dtype)
            for _ in range(_MOST_ITERATIONS):
                for i in range(count):
                    gradient[i] = sum(form[i, j] * estimate[j] for j in range(count))
                value = sum(estimate[i] * gradient[i] for i in range(count))
                if max(abs(gradient[i] - value) for i in range(count)) < _TOLERANCE / count:
                    break
                for i in range(count):
                    step = (value - gradient[i]) / form[i, i]
                    total = 1 + step
                    estimate[i] += step
                    value = (value + step * (step * form[i, i] + 2 * gradient[i])) / total / total
                    for j in range(count):
                        gradient[j] = (gradient[j] + step * form[i, j]) / total
                        estimate[j] /= total
            for i in range(count):
                out[row, i] = estimate[i]

    @script
    def fill_form(self, pairs: KernelTensor, form: KernelTensor) -> None:
        for i in range(self.classes):
            form[i, i] = 0
        pair = 0
        for i in range(self.classes):
            for j in range(i + 1, self.classes):
                wins, loses = pairs[pair], 1 - pairs[pair]
                form[i, i] += loses * loses
                form[j, j] += wins * wins
                form[i, j] = -wins * loses
                form[j, i] = -wins * loses
                pair += 1


@attrs.frozen(eq=False)
class Machine:
    """The arrays are flat, as in a file. With no `vectors`, the `coefficients` are those of a linear model."""

    similarity: Similarity
    vectors: np.ndarray
    coefficients: np.ndarray
    intercepts: np.ndarray


def _first(values: np.ndarray, count: int, what: str) -> np.ndarray:
    if values.size < count:
        raise ModelError(f"the machine has {values.size} {what}, but needs {count}")
    return values[:count]


def regress(x: Tensor, machine: Machine, vector_count: int, sign_only: bool) -> Tensor:
    """A column of values, or if `sign_only` of 1 where the value is positive and -1 where it is not."""
    coefficients = machine.coefficients
    if vector_count:
        x = machine.similarity.between(x, as_matrix(machine.vectors, vector_count, "elements of support vectors"))
        coefficients = _first(coefficients, vector_count, "coefficients")
    values = affine(x, as_matrix(coefficients, 1, "coefficients"), _first(machine.intercepts, 1, "intercepts"))
    return ew.where(ew.less(0, values), constant(1, float32), -1) if sign_only else values


def classify(
    x: Tensor,
    machine: Machine,
    vector_counts: np.ndarray,
    labels: Tensor,
    calibration: tuple[np.ndarray, np.ndarray],
    transform: str,
) -> tuple[Tensor, Tensor]:
    """Each sample's label, which wins the most pairs, and its decisions.

    The vectors are sorted by class. Given the slope and offset of each pair's sigmoid as the `calibration`, it gives
    each class's probability in place of the decisions.
    """
    classes = labels.size
    assert isinstance(classes, int)
    if not vector_counts.any():
        return _classify_linearly(x, machine, labels, classes, transform)
    if classes < 2 or vector_counts.size != classes or vector_counts.min() < 0:
        raise ModelError(f"the counts of support vectors {vector_counts.tolist()} do not fit {classes} classes")
    firsts, seconds = np.triu_indices(classes, 1)
    decisions = _decisions(x, machine, vector_counts)

    # A pair's vote goes to its second class, and moves to its first if the decision is positive.
    ballots = np.eye(classes, dtype=np.float32)
    first_wins = ew.cast(ew.less(0, decisions), float32)
    label = best_label(affine(first_wins, (ballots[firsts] - ballots[seconds]).T, ballots[seconds].sum(0)), labels)

    if any(each.size for each in calibration):
        slopes, offsets = (constant(_first(each, firsts.size, "terms for probabilities")) for each in calibration)
        pairs = ew.sigmoid(ew.negative(ew.add(ew.multiply(decisions, slopes), offsets)))
        pairs = ew.clip(pairs, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return label, transformed(apply(CouplePairs(classes), pairs), transform)
    if classes == 2:
        return label, both_classes(decisions, transform, is_probability=transform != "none")
    return label, transformed(decisions, transform)


def _decisions(x: Tensor, machine: Machine, vector_counts: np.ndarray) -> Tensor:
    """A vector has a coefficient against each class but its own, and counts only in the pairs of its own class."""
    classes, total = vector_counts.size, int(vector_counts.sum())
    vectors = as_matrix(machine.vectors, total, "elements of support vectors")
    coefficients = _first(machine.coefficients, (classes - 1) * total, "coefficients").reshape(classes - 1, total)
    firsts, seconds = np.triu_indices(classes, 1)
    owners = np.repeat(np.arange(classes), vector_counts)
    weights = np.where(owners == firsts[:, None], coefficients[seconds - 1], 0)
    weights = np.where(owners == seconds[:, None], coefficients[firsts], weights)
    intercepts = _first(machine.intercepts, firsts.size, "intercepts")
    return affine(machine.similarity.between(x, vectors), weights, intercepts)


def _classify_linearly(
    x: Tensor, machine: Machine, labels: Tensor, classes: int, transform: str
) -> tuple[Tensor, Tensor]:
    weights = as_matrix(machine.coefficients, classes, "coefficients")
    scores = affine(x, weights, _first(machine.intercepts, 1, "intercepts").repeat(classes))
    if classes != 2:
        return best_label(scores, labels), transformed(scores, transform)
    # ONNX Runtime gives the second label whenever either score is high enough, and not only if the second is the best.
    first, second = views.split(scores, 1, (1, 1))
    is_high = ew.less(0, first) if (weights < 0).any() else ew.less_equal(0.5, first)
    return binary_label(ew.bit_or(is_high, ew.less(first, second)), labels), transformed(scores, transform)
