"""Random graphs in the graph IR. The builder knows every shape, so each is well typed."""

from dynvm.errors import ShapeError
from dynvm.ir import sizes
from dynvm.ir.dtypes import dtype_of, float32, int32, int64
from dynvm.ir.graph import Function, TensorType, Value
from dynvm.ir.graph_text import format_function
from dynvm.ir.sizes import Symbol
from dynvm.ops import compaction, convolution, creation, indexing, reductions, sorting, views
from dynvm.ops import elementwise as ew
from dynvm.ops.branching import join
from dynvm.ops.builder import Builder, Tensor, apply, condition_of, constant, current, scalar
from dynvm.ops.gelu import gelu
from dynvm.ops.looping import Step, loop
from dynvm.ops.matmul import matmul
from dynvm.ops.normalisation import standardise
from dynvm.ops.padding import pad
from dynvm.ops.pooling import Pool
from dynvm.ops.resampling import Magnify
from dynvm.ops.running import CumSum
from dynvm.ops.unique import unique
from tests.fuzz.plans import MOST_ELEMENTS, Plan, quarters, resized

FREE = P, Q, R = Symbol("p"), Symbol("q"), Symbol("r")
SAME_SHAPE = ("unary", "unary", "softmax", "cumsum", "scatter", "sort", "centre", "integers")
SAME_RANK = (*SAME_SHAPE, "slice", "concat", "pad", "compress", "top_k", "gather", "transpose", "matmul", "branch")


class TypedGraph(Plan):
    """Every value is a float32 tensor of rank 1 to 4."""

    STEPS = (
        *SAME_RANK,
        *("binary",) * 4,
        *("reduce", "reduce", "reshape", "reshape", "slice", "transpose", "where", "expand", "matmul", "convolve"),
        *("convolve", "pool", "nonzero", "unique", "split", "loop", "loop", "of_sizes", "compress"),
    )
    COSTLY = ("sort", "top_k", "gather", "unique", "matmul", "convolve", "loop", "branch", "compress", "nonzero")

    def __init__(self, seed, keep=None):
        self.params, self.given, self.exact = [], {}, set()
        with Builder().active() as builder:
            results = self.grow(seed, keep)
        body = builder.block(results, tuple(self.params), tuple(self.given))
        self.function = Function(body, tuple(f"y{n}" for n in range(len(results))))

    def text(self):
        given = ", ".join(f"{symbol.name} = {sizes.format_size(size)}" for symbol, size in self.given.items())
        return f"{format_function(self.function, weights=False)}\nwhere {given}"

    def feed(self, *free):
        def size(n):
            return sizes.substitute(self.given.get(n, n), dict(zip(FREE, free)))

        return {x.name: quarters(list(map(size, x.type.shape)), n, *free) for n, x in enumerate(self.params)}

    def step(self, name, x):
        try:
            y = getattr(self, name)(x)
        except ShapeError:
            return x
        if y is None or not 1 <= y.ndim <= 4 or self.most(y.size) > MOST_ELEMENTS:
            return x
        self.values.append(y)
        return y

    def nominal(self, size):
        """In terms of p, q and r, which the compiler cannot know."""
        return sizes.substitute(size, self.given)

    def most(self, size):
        size = self.nominal(size)
        return sizes.substitute(size, dict.fromkeys(sizes.symbols_of([size]), 12))

    def is_free(self, size):
        return sizes.symbols_of([self.nominal(size)]) <= set(FREE)

    def first(self):
        return self.input(self.rng.choices([*FREE, *FREE, 1, 4, 19], k=self.pick(1, 2, 2, 3, 3, 4)))

    def input(self, shape):
        """A size that depends on data becomes 1, and None is 1 only at run time."""

        def size(n):
            if isinstance(n, int):
                return n
            symbol = Symbol(f"n{len(self.given)}")
            self.given[symbol] = self.nominal(n) if n is not None and self.is_free(n) else 1
            return symbol

        self.params.append(Value(TensorType(float32, tuple(map(size, shape))), f"x{len(self.params)}"))
        return self.like(Tensor(self.params[-1]))

    def like(self, y, *sources):
        """`y`, which is exact if its `sources` are."""
        if all(x.value in self.exact for x in sources):
            self.exact.add(y.value)
        return y

    def exactly(self, x):
        return x if x.value in self.exact else self.like(views.expand(self.input(x.shape), x.shape))

    def positive(self, x):
        return ew.less(self.pick(0, 0, 1, 99, -99), self.exactly(x))

    def partner(self, x):
        def fits(y):
            pairs = zip(x.shape[::-1], y.shape[::-1])
            return all(self.nominal(a) == self.nominal(b) or 1 in (a, b) for a, b in pairs)

        if (others := [y for y in self.values if y is not x and fits(y)]) and self.maybe(0.7):
            return self.pick(*others)
        if self.maybe(0.3):
            return constant(self.noise(*(n if isinstance(n, int) else 1 for n in x.shape[-self.pick(1, 2) :])))
        return self.input([self.pick(n, n, 1, None) for n in x.shape[self.rng.randrange(x.ndim) :]])

    # Fusable chains

    def unary(self, x):
        if self.maybe():
            return self.like(self.pick(ew.negative, ew.absolute, lambda x: ew.maximum(x, 0))(x), x)
        return self.pick(ew.tanh, ew.sigmoid, gelu, ew.erf)(x)

    def binary(self, x):
        pair = self.rng.sample([x, self.partner(x)], 2)
        if self.maybe(0.25):
            return ew.multiply(*pair)
        return self.like(self.pick(ew.add, ew.subtract, ew.maximum)(*pair), *pair)

    def where(self, x):
        y = self.partner(x)
        return self.like(ew.where(self.positive(self.partner(x) if self.maybe(0.3) else x), x, y), x, y)

    def integers(self, x):
        whole = ew.cast(ew.clip(self.exactly(x), -50, 50), dtype_of(self.pick("int8", "int32", "int64")))
        whole = self.pick(ew.modulo, ew.floor_divide, ew.bit_xor, ew.multiply)(whole, self.pick(2, 3, -5))
        return self.like(ew.cast(whole, float32))

    def reduce(self, x):
        axes, combine = sorted({self.axis(x) for _ in range(self.pick(1, 1, 2))}), self.pick("add", "max", "min")
        y = reductions.reduce(combine, x, axes, self.maybe(0.75))
        return self.like(y if combine == "add" else ew.clip(y, -9, 9), x)

    def softmax(self, x):
        return self.pick(reductions.softmax, reductions.log_softmax)(x, self.axis(x))

    def centre(self, x):
        return standardise(x, [self.axis(x)], 0.1)

    def cumsum(self, x):
        return self.like(apply(CumSum(self.axis(x), self.maybe(), self.maybe()), x), x)

    def of_sizes(self, x):
        axis = self.axis(x)
        counts = creation.arange(scalar(0), scalar(x.shape[axis]), scalar(1))
        counts = views.with_shape(counts, (x.shape[axis],) + (1,) * (x.ndim - axis - 1))
        return self.like(ew.where(ew.less(counts, scalar(x.shape[self.axis(x)] // 2)), x, 1), x)

    # Views

    def transpose(self, x):
        return self.like(views.transpose(x, self.rng.sample(range(x.ndim), x.ndim)), x)

    def reshape(self, x):
        axis, shape = self.axis(x), x.shape
        shapes = [y.shape for y in self.values if y.shape != shape and self.nominal(y.size) == self.nominal(x.size)]
        shapes += [shape[::-1], (*shape[:axis], 1, *shape[axis:])]
        shapes += [(*shape[:axis], sizes.product(shape[axis : axis + 2]), *shape[axis + 2 :])] * 2
        if self.nominal(shape[axis]) % 2 == 0:
            shapes += [(*shape[:axis], shape[axis] // 2, 2, *shape[axis + 1 :])] * 2
        return self.like(views.reshape(x, self.pick(*shapes)), x)

    def slice(self, x):
        def span(n):
            start, stop = self.pick(0, 0, 1, -1, -2, n // 2), self.pick(999, 999, -1, 3, n // 2)
            return (start, stop, self.pick(1, 1, 2, 3)) if self.maybe(0.8) else (-1, -999, self.pick(-1, -2))

        axes = {self.axis(x) for _ in range(self.pick(1, 2))}
        return self.like(views.slice_axes(x, {axis: span(x.shape[axis]) for axis in axes}), x)

    def split(self, x):
        axis = self.axis(x)
        half = x.shape[axis] // 2
        a, b, _ = views.split(x, axis, [half, half, x.shape[axis] - 2 * half])
        return ew.multiply(a, ew.sigmoid(b))

    def concat(self, x):
        axis = self.axis(x)
        wanted = [self.nominal(n) for n in resized(x.shape, axis, 0)]
        fit = [
            y for y in self.values if y.ndim == x.ndim and list(map(self.nominal, resized(y.shape, axis, 0))) == wanted
        ]
        parts = self.rng.sample([x, self.pick(x, *fit), self.unary(x)], self.pick(2, 3))
        return self.like(views.concat(parts, axis), *parts)

    def expand(self, x):
        if self.maybe():
            return self.like(views.tile(x, resized((1,) * x.ndim, self.axis(x), 2)), x)
        return self.like(views.expand(x, (self.pick(3, x.shape[-1]), *x.shape)), x)

    def pad(self, x):
        before, after = (resized((0,) * x.ndim, self.axis(x), self.pick(0, 1, 3)) for _ in range(2))
        return self.like(pad(x, before, after, self.pick("constant", "constant", "edge", "reflect", "wrap")), x)

    # Indices, and sizes that depend on data

    def indices(self, n):
        """At most `n`, into an axis of that size."""
        every = creation.arange(scalar(n - 1), scalar(-1), scalar(-self.pick(1, 2)))
        return self.pick(every, ew.floor_divide(every, 2), ew.subtract(every, scalar(n)))

    def gather(self, x):
        axis = self.axis(x)
        if self.maybe():
            return self.like(indexing.take(x, self.indices(x.shape[axis]), axis), x)
        return self.like(apply(indexing.TakeAlong(axis), x, sorting.sort(self.exactly(x), axis)[1]), x)

    def scatter(self, x):
        at, combine = self.indices(x.shape[0]), self.pick("set", "add", "max")
        updates = indexing.take(self.unary(x), at, 0)
        return self.like(apply(indexing.ScatterND(1, combine), x, views.unsqueeze(at, [1]), updates), x, updates)

    def sort(self, x):
        values, indices = sorting.sort(self.exactly(x), self.axis(x), self.maybe())
        return self.like(self.pick(values, ew.cast(indices, float32)))

    def top_k(self, x):
        axis = self.axis(x)
        k = self.pick(sizes.minimum(x.shape[axis], self.pick(1, 3)), x.shape[axis] // 2)
        if self.maybe(0.3):
            k = sizes.minimum(x.shape[axis], self.count(x))
        values, indices = sorting.top_k(self.exactly(x), k, axis, self.maybe())
        return self.like(self.pick(values, ew.cast(indices, float32)))

    def count(self, x):
        """A number from 0 to 3 that only the data knows."""
        total = reductions.reduce("add", ew.cast(self.positive(x), self.pick(int32, int64)), range(x.ndim), False)
        return sizes.maximum(current().elements(total)[0], 0) % 4

    def compress(self, x):
        axis = self.axis(x)
        summary = reductions.reduce("add", self.exactly(x), [n for n in range(x.ndim) if n != axis], False)
        return self.like(compaction.compress(x, self.positive(self.like(summary)), axis), x)

    def nonzero(self, x):
        found = compaction.argwhere(self.positive(x), by_axis := self.maybe(0.3))
        if by_axis or self.maybe(0.3):
            return self.like(ew.cast(found, float32))
        return self.like(apply(indexing.GatherND(x.ndim), x, found), x)

    def unique(self, x):
        found = unique(self.exactly(x), self.pick(None, self.axis(x)), self.maybe())
        return self.like(ew.cast(self.pick(*found), float32))

    # Tuned kernels and their epilogues

    def epilogue(self, y):
        for name in self.rng.choices(["unary", "binary"], k=self.pick(0, 1, 2)):
            y = getattr(self, name)(y)
        return y

    def matmul(self, x):
        depth = x.shape[-1]
        if x.ndim < 2:
            return None
        if isinstance(depth, int) and self.maybe(0.8):
            right = constant(self.noise(depth, self.pick(1, 4, 19, 40), scale=0.3))
        elif self.is_free(depth) and self.maybe():
            right = self.input([depth, self.pick(1, 4, Q)])
        else:
            right = views.move_axis(ew.tanh(x), -1, -2)
        return self.epilogue(matmul(x, right))

    def image(self, x):
        if x.ndim >= 3 and isinstance(x.shape[1], int) and 0 < x.shape[1] < 50:
            return x
        return self.input([self.pick(1, P), self.pick(1, 3, 4, 17), *self.pick((Q,), (Q, R), (Q, R), (5, R))])

    def convolve(self, x):
        x = self.image(x)
        rank, channels = x.ndim - 2, x.shape[1]
        groups = self.pick(1, 1, channels, 2 - channels % 2)
        filters = groups * self.pick(1, 2) if groups > 2 else groups * self.pick(1, 3, 8, 18)
        window, strides = (self.pick(1, 2, 3, 3),) * rank, tuple(self.pick(1, 1, 2) for _ in range(rank))
        dilations, bias = (self.pick(1, 1, 2),) * rank, self.pick(None, constant(self.noise(filters)))
        reach = dilations[0] * (window[0] - 1)
        if self.maybe(0.15):
            weights = constant(self.noise(channels, filters // groups, *window, scale=0.3))
            extents = tuple(n * stride for n, stride in zip(x.shape[2:], strides))
            return convolution.conv_transpose(x, weights, bias, strides, dilations, (0,) * rank, extents, groups)
        shape = filters, channels // groups, *window
        weights = constant(self.noise(*shape, scale=0.3)) if self.maybe(0.85) else self.input(shape)
        before, after = (reach // 2,) * rank, (reach - reach // 2,) * rank
        y = convolution.conv(x, weights, bias, convolution.Geometry(strides, dilations, before, after, groups))
        return self.epilogue(ew.multiply(y, constant(self.noise(filters, *[1] * rank))) if self.maybe(0.3) else y)

    def pool(self, x):
        if self.maybe(0.3):
            return self.like(apply(Magnify(resized((1,) * x.ndim, self.axis(x), 2)), x), x)
        axis, ones, zeros = self.axis(x), (1,) * x.ndim, (0,) * x.ndim
        window, strides, edge = resized(ones, axis, 3), resized(ones, axis, self.pick(1, 2)), resized(zeros, axis, 1)
        return apply(Pool(self.pick("max", "mean", "padded_mean"), window, strides, ones, edge, edge), x)

    # Control flow

    def condition(self, x):
        if self.maybe():
            return condition_of(reductions.reduce("max", self.positive(x), range(x.ndim), False))
        return self.pick(sizes.less, sizes.equal)(x.shape[self.axis(x)], self.pick(1, 2, 4, x.shape[0]))

    def branch(self, x):
        condition, sides, results = self.condition(x), [], []
        if current().truth(condition) is not None:
            return None
        for holds in condition, 1 - condition:
            with current().branch(holds).active() as side:
                y = self.inside(x, SAME_RANK) if self.maybe(0.8) else x
                sides.append(side)
                results.append(y if y.ndim == x.ndim else x)
        return self.like(join(condition, *sides, [results])[0], *results)

    def loop(self, x):
        limit = self.pick(0, 2, 3, sizes.minimum(x.shape[self.axis(x)], 3), None)
        limit, start = self.count(x) if limit is None else limit, self.rng.getstate()
        x = ew.negative(x) if self.maybe() else x

        def body(counter, state):
            """It is built several times, and must make the same choices each time."""
            self.rng.setstate(start)
            old, other = state
            new = self.inside(old, self.pick(SAME_SHAPE, SAME_SHAPE, ("slice", "compress", "pad", "top_k", "branch")))
            if self.maybe(0.3):
                new = views.concat([new, views.slice_axes(new, {0: (0, counter, 1)})], 0)
            part = views.with_shape(new, [new.size])
            again = self.condition(new) if self.maybe(0.3) else 1
            return Step(self.pick([new, other], [other, new], [new, old]), [part], again)

        done = loop(limit, [x, self.pick(x, ew.absolute(x))], body)
        return self.pick(*done.state, *done.parts)
