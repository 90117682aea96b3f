"""Random ONNX graphs of single operators and control flow, with shared intermediates and unknown sizes."""

import itertools

import attrs
import numpy as np

from dynvm.testing.harsh import STYLES, harsh
from tests.fuzz.plans import MOST_ELEMENTS, SIZES, Plan, quarters, resized
from tests.support import model

SYMBOLS = ("p", "q", "r")
FAR = 2**63 - 1
SAME_SHAPE = ("unary", "unary", "softmax", "cumsum", "scatter", "triangle")


@attrs.frozen
class Value:
    name: str
    shape: tuple  # of numbers, and of Python expressions over `SYMBOLS`
    exact: bool = False


def size_of(size, sizes):
    return eval(str(size), {}, dict(zip(SYMBOLS, sizes)))


def count(x, sizes):
    return np.prod([size_of(n, sizes) for n in x.shape], dtype=float)


class OnnxGraph(Plan):
    """Every value is a float tensor that is not empty, since ONNX Runtime does not take those everywhere."""

    STEPS = (
        *SAME_SHAPE,
        *("binary",) * 5,
        *("reduce", "reduce", "reduce", "transpose", "transpose", "where", "reshape", "reshape", "slice", "concat"),
        *("gather", "matmul", "matmul", "top_k", "expand", "compress", "nonzero", "pad", "split", "arg_max"),
        *("branch", "loop", "growing_loop", "sequence", "tile"),
    )

    def __init__(self, seed, keep=None, half=False):
        self.half = half
        self.lines, self.weights, self.inputs, self.serial = [], {}, [], itertools.count()
        self.outputs = [self.same("Identity", x) for x in self.grow(seed, keep)]

    def text(self):
        def declared(x):
            return f"float[{', '.join(str(n) if isinstance(n, int) else '?' for n in x.shape)}] {x.name}"

        inputs, outputs = ", ".join(map(declared, self.inputs)), ", ".join(f"float[] {x.name}" for x in self.outputs)
        return f"g ({inputs}) => ({outputs}) {{\n" + "\n".join(self.lines) + "\n}"

    def model(self):
        text = self.text()
        if self.half:
            text = text.replace("float[", "float16[").replace("Cast<to = 1>", "Cast<to = 10>")
        return model(text, 20, **self.weights)

    def feed(self, *sizes):
        return {x.name: quarters([size_of(n, sizes) for n in x.shape], k, *sizes) for k, x in enumerate(self.inputs)}

    def harsh_feed(self, style, *sizes):
        """The first input has this style, and each of the others has it too or else any."""
        rng, dtype = np.random.default_rng([self.seed, *sizes]), np.dtype(np.float16 if self.half else np.float32)
        styles = [style, *(style if rng.random() < 0.7 else rng.choice(STYLES) for _ in self.inputs)]
        shapes = {x.name: tuple(size_of(n, sizes) for n in x.shape) for x in self.inputs}
        return {name: harsh(each, rng, shape, dtype) for (name, shape), each in zip(shapes.items(), styles)}

    def step(self, name, x):
        y = getattr(self, name)(x)
        if not y or not y.shape or count(y, (12, 12, 12)) > MOST_ELEMENTS:
            return x
        self.values.append(y)
        return y

    def first(self):
        return self.input(self.rng.choices([*SYMBOLS, *SYMBOLS, 1, 4, 19], k=self.rng.randint(1, 3)))

    def input(self, shape):
        self.inputs.append(Value(f"x{len(self.inputs)}", tuple(shape), True))
        return self.inputs[-1]

    def constant(self, value):
        array = np.asarray(np.float32(value) if isinstance(value, float) else value)
        if self.half and array.dtype == np.float32:
            array = np.where(np.isinf(array), array, array.clip(-65504, 65504)).astype(np.float16)
        if array.size > 4 or array.ndim > 1 or array.dtype not in (np.float32, np.int64):
            self.weights[name := f"w{len(self.weights)}"] = array
            return Value(name, array.shape)
        attribute = f"value_{'float' if array.dtype.kind == 'f' else 'int'}{'s' * array.ndim}"
        return self.call(f"Constant<{attribute} = {array.tolist()}>", array.shape)

    def weight(self, *shape, scale=1):
        return self.constant(self.noise(*shape, scale=scale))

    def name(self):
        return f"v{next(self.serial)}"

    def call(self, op, shape, *inputs, exact=False, outputs=1):
        """Inputs that are no `Value` become constants, and None is left out."""
        names = ["" if x is None else x.name if isinstance(x, Value) else self.constant(x).name for x in inputs]
        results = [Value(self.name(), tuple(shape), exact) for _ in range(outputs)]
        self.lines.append(f"{', '.join(y.name for y in results)} = {op}({', '.join(names)})")
        return results if outputs > 1 else results[0]

    def same(self, op, x, *others):
        return self.call(op, x.shape, x, *others)

    def moved(self, op, shape, x, *others):
        return self.call(op, shape, x, *others, exact=x.exact)

    def size(self, x, axis):
        """As a vector of one element."""
        return self.call("Gather", (1,), self.call("Shape", (), x), [axis])

    def exactly(self, x):
        return x if x.exact else self.input(x.shape)

    def positive(self, x):
        return self.same("Greater", self.exactly(x), self.pick(0.0, 0.0, 1.0, 99.0, -99.0))

    def block(self, params, build):
        """A subgraph, whose results `build` gives as pairs of a type and a value."""
        outer, self.lines = self.lines, []
        results = ", ".join(f"{kind} {self.same('Identity', y).name}" for kind, y in build())
        lines, self.lines = self.lines, outer
        return f"{self.name()} ({params}) => ({results}) {{\n  " + "\n  ".join(lines) + "\n}"

    def repeat(self, trips, x, body, outputs=1):
        """A loop whose `body(counter, state)` gives the next state, and then any scan outputs."""
        counter, again, state = Value(self.name(), ()), Value(self.name(), ()), Value(self.name(), x.shape)
        params = f"int64 {counter.name}, bool {again.name}, float[] {state.name}"
        text = self.block(params, lambda: [("bool", again), *(("float[]", y) for y in body(counter, state))])
        return self.call(f"Loop<body = {text}>", x.shape, trips, np.array(True), x, outputs=outputs)

    def partner(self, x):
        """Something that broadcasts with `x`, and the shape that they make."""

        def joint(y):
            rank = max(len(x.shape), len(y.shape))
            pairs = list(zip(*((1,) * (rank - len(v.shape)) + v.shape for v in (x, y))))
            return all(a == b or 1 in (a, b) for a, b in pairs) and [b if a == 1 else a for a, b in pairs]

        others = [y for y in self.values if y is not x and joint(y)]
        if others and self.maybe(0.8):
            y = self.pick(*others)
        elif self.maybe(0.3):
            y = self.weight(*(n if isinstance(n, int) else 1 for n in x.shape[-1:]))
        else:
            # The size "1" is 1 only at run time.
            y = self.input([self.pick(n, n, 1, "1") for n in x.shape[self.rng.randrange(len(x.shape)) :]])
            return y, x.shape
        return y, joint(y)

    def unary(self, x):
        if self.maybe(0.4):
            return self.moved(self.pick("Neg", "Abs", "Relu"), x.shape, x)
        smooth = "Tanh", "Sigmoid", "Softsign", "Erf", "LeakyRelu", "Elu", "HardSwish", "HardSigmoid", "Softplus"
        return self.same(self.pick(*smooth), x)

    def binary(self, x):
        (y, shape), op = self.partner(x), self.pick("Add", "Sub", "Sub", "Mul", "Max")
        return self.call(op, shape, *self.rng.sample([x, y], 2), exact=x.exact and y.exact and op != "Mul")

    def where(self, x):
        y, shape = self.partner(x)
        return self.call("Where", shape, self.positive(self.pick(x, self.input(x.shape[-1:]))), x, y)

    def reduce(self, x):
        axes, keep = {self.axis(x) for _ in range(self.pick(1, 1, 2))}, self.maybe(0.75)
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keep or axis not in axes]
        op = self.pick("Mean", "Max", "Min", "Sum", "L2", "LogSumExp")
        exact = x.exact and op in ("Max", "Min", "Sum")
        return self.call(f"Reduce{op}<keepdims = {int(keep)}>", shape, x, sorted(axes), exact=exact)

    def arg_max(self, x):
        axis = self.axis(x)
        op = f"{self.pick('ArgMax', 'ArgMin')}<axis = {axis}, select_last_index = {self.pick(0, 1)}>"
        shape = resized(x.shape, axis, 1)
        return self.moved(f"GatherElements<axis = {axis}>", shape, x, self.call(op, shape, self.exactly(x)))

    def softmax(self, x):
        return self.same(f"{self.pick('Softmax', 'LogSoftmax')}<axis = {self.axis(x)}>", x)

    def triangle(self, x):
        return len(x.shape) > 1 and self.moved(f"Trilu<upper = {self.pick(0, 1)}>", x.shape, x, self.pick(-1, 0, 2))

    def permute(self, x, *order):
        return self.moved(f"Transpose<perm = {list(order)}>", [x.shape[axis] for axis in order], x)

    def transpose(self, x):
        return self.permute(x, *self.rng.sample(range(len(x.shape)), len(x.shape)))

    def reshape(self, x):
        axis, shape = self.axis(x), x.shape
        others = [y for y in self.values if y.shape != shape and all(count(y, n) == count(x, n) for n in SIZES)]
        if others and axis:
            like = self.pick(*others)
            return self.moved("Reshape", like.shape, x, self.call("Shape", (), like))
        if axis:
            merged = "*".join(f"({n})" for n in shape[axis - 1 :])
            return self.moved("Reshape", (*shape[: axis - 1], merged), x, [0] * (axis - 1) + [-1])
        axis = self.rng.randint(0, len(shape))
        return len(shape) < 4 and self.moved("Unsqueeze", (*shape[:axis], 1, *shape[axis:]), x, [axis])

    def slice(self, x):
        axis = self.axis(x)
        n = x.shape[axis]
        start, stop, step, size = self.pick(
            (-1, -FAR, -1, n), (0, FAR, 2, f"(({n})+1)//2"), (-1, FAR, 1, 1), (-2, FAR, 1, f"min({n},2)")
        )
        return self.moved("Slice", resized(x.shape, axis, size), x, [start], [stop], [axis], [step])

    def concat(self, x):
        axis, y = self.axis(x), self.pick(x, *(y for y in self.values if y.shape == x.shape))
        return self.call(f"Concat<axis = {axis}>", resized(x.shape, axis, f"2*({x.shape[axis]})"), x, y)

    def tile(self, x):
        axis = self.axis(x)
        repeats = list(resized((1,) * len(x.shape), axis, 2))
        return self.moved("Tile", resized(x.shape, axis, f"2*({x.shape[axis]})"), x, repeats)

    def split(self, x):
        axis = self.axis(x)
        both = self.same(f"Concat<axis = {axis}>", x, self.unary(x))
        return self.same("Mul", *self.call(f"Split<axis = {axis}, num_outputs = 2>", x.shape, both, outputs=2))

    def pad(self, x):
        axis, before, after = self.axis(x), self.pick(0, 1, 3), self.pick(0, 2)
        op, size = f'Pad<mode = "{self.pick("constant", "edge")}">', f"({x.shape[axis]})+{before + after}"
        return self.moved(op, resized(x.shape, axis, size), x, [before, after], 0.5, [axis])

    def gather(self, x):
        axis, at = self.axis(x), self.rng.choices([0, -1], k=self.pick(1, 2, 4))
        return self.moved(f"Gather<axis = {axis}>", resized(x.shape, axis, len(at)), x, at)

    def scatter(self, x):
        first = self.call("Gather", (), self.unary(x), [0])
        return self.same(f'ScatterND<reduction = "{self.pick("none", "add", "max")}">', x, [[-1]], first)

    def matmul(self, x):
        if len(x.shape) < 2:
            return None
        if isinstance(depth := x.shape[-1], int):
            right = self.weight(depth, self.pick(1, 4, 19), scale=depth**-0.5)
        elif others := [y for y in self.values if y.shape[-2:-1] == (depth,) and y.shape[:-2] in ((), x.shape[:-2])]:
            right = self.pick(*others)
        else:
            right = self.input([depth, self.pick(depth, "q", 1)])
        return self.call("MatMul", (*x.shape[:-1], right.shape[-1]), x, right)

    def cumsum(self, x):
        op = f"CumSum<reverse = {self.pick(0, 1)}, exclusive = {self.pick(0, 1)}>"
        return self.moved(op, x.shape, x, self.axis(x))

    def top_k(self, x):
        axis, most = self.axis(x), self.pick(1, 3)
        k, shape = (
            self.call("Min", (), self.size(x, axis), [most]),
            resized(x.shape, axis, f"min({x.shape[axis]},{most})"),
        )
        op = f"TopK<axis = {axis}, largest = {self.pick(0, 1)}>"
        values, indices = self.call(op, shape, x, k, exact=x.exact, outputs=2)
        return self.moved("Cast<to = 1>", shape, indices) if x.exact and self.maybe() else values

    def expand(self, x):
        return len(x.shape) < 4 and self.moved("Expand", (4, *x.shape), x, [4] + [1] * len(x.shape))

    def compress(self, x):
        """The result is summed, since its length may be 0."""
        axis = self.axis(x)
        kept = self.unary(self.call(f"Compress<axis = {axis}>", (), x, self.positive(self.input([x.shape[axis]]))))
        return self.call("ReduceSum", resized(x.shape, axis, 1), kept, [axis])

    def nonzero(self, x):
        """`x[mask] = f(x[mask])`, as PyTorch exports it."""
        at = self.call("Transpose", (), self.call("NonZero", (), self.positive(x)))
        return self.same("ScatterND", x, at, self.unary(self.call("GatherND", (), x, at)))

    def branch(self, x):
        if self.maybe():
            condition = self.call("Greater", (), self.call("ReduceSum<keepdims = 0>", (), self.exactly(x)), 0.0)
        else:
            condition = self.call(self.pick("Equal", "Greater"), (), self.size(x, self.axis(x)), [self.pick(1, 2, 4)])
        steps = (*SAME_SHAPE, "branch", "nonzero")
        then, otherwise = (self.block("", lambda: [("float[]", self.inside(x, steps))]) for _ in range(2))
        return self.call(f"If<then_branch = {then}, else_branch = {otherwise}>", x.shape, condition)

    def loop(self, x):
        def body(counter, state):
            y = self.inside(state, (*SAME_SHAPE, "branch"))
            return [self.same("Add", y, self.pick(x, self.call("Cast<to = 1>", (), counter))), self.pick(y, state)]

        trips = self.pick(1, 2, 3)
        last, every = self.repeat(trips, x, body, 2)
        return Value(every.name, (trips, *x.shape)) if len(x.shape) < 4 and self.maybe() else last

    def growing_loop(self, x):
        def body(counter, state):
            newest = self.call(f"Gather<axis = {axis}>", (), state, [-1])
            return [self.call(f"Concat<axis = {axis}>", (), state, self.unary(newest))]

        axis = self.axis(x)
        trips = self.call("Squeeze", (), self.call("Mod", (), self.size(x, 0), [3]))
        return Value(self.repeat(trips, x, body).name, resized(x.shape, axis, f"({x.shape[axis]})+({x.shape[0]})%3"))

    def sequence(self, x):
        axis = self.axis(x)
        items = self.call(f"SplitToSequence<axis = {axis}>", (), x)
        items = self.call("SequenceInsert", (), items, self.unary(self.call("SequenceAt", (), items, -1)), 0)
        return self.call(f"ConcatFromSequence<axis = {axis}>", resized(x.shape, axis, f"({x.shape[axis]})+1"), items)
