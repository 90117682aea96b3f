"""Seeded random graphs of the operators that fuse, with shared intermediates and unknown sizes."""

import random

import attrs
import numpy as np

from tests.support import model

SYMBOLS = ("p", "q", "r")


@attrs.frozen
class Value:
    name: str
    shape: tuple  # of numbers, and of Python expressions over `SYMBOLS`


def size_of(size, sizes):
    return eval(str(size), {}, sizes)


class RandomGraph:
    """Every value is a float tensor of modest magnitude, and is compared only where rounding cannot tip the result."""

    def __init__(self, seed):
        self.rng, self.lines, self.weights, self.inputs, self.values = random.Random(seed), [], {}, [], []
        self.read = set()
        self.values.append(self.input(self.rng.choices([*SYMBOLS, *SYMBOLS, 1, 4, 19], k=self.rng.randint(1, 3))))
        steps = [self.unary] * 3 + [self.binary] * 7 + [self.reduce] * 4 + [self.transpose] * 2
        steps += [self.where, self.softmax, self.reshape, self.reshape, self.slice, self.concat, self.gather]
        steps += [self.matmul, self.matmul, self.cumsum, self.top_k, self.scatter, self.expand, self.compress]
        for _ in range(self.rng.randint(4, 18)):
            x = self.rng.choice(self.values[-self.rng.choice([1, 2, 6]) :])
            if (y := self.rng.choice(steps)(x)) and y.shape:
                self.values.append(y)
        self.outputs = [x for x in self.values if x.name not in self.read or self.rng.random() < 0.07]

    def text(self):
        def declared(x):
            return f"float[{', '.join(str(n) if isinstance(n, int) else '?' for n in x.shape)}] {x.name}"

        inputs, outputs = ", ".join(map(declared, self.inputs)), ", ".join(f"float[] {x.name}" for x in self.outputs)
        return f"g ({inputs}) => ({outputs}) {{\n" + "\n".join(self.lines) + "\n}"

    def model(self):
        return model(self.text(), **self.weights)

    def feed(self, *sizes):
        rng, sizes = np.random.default_rng(sizes), dict(zip(SYMBOLS, sizes))
        return {x.name: rng.standard_normal([size_of(n, sizes) for n in x.shape], np.float32) for x in self.inputs}

    def input(self, shape):
        self.inputs.append(Value(f"x{len(self.inputs)}", tuple(shape)))
        return self.inputs[-1]

    def constant(self, array):
        self.weights[name := f"w{len(self.weights)}"] = array
        return Value(name, np.shape(array))

    def weight(self, *shape):
        return self.constant(np.random.default_rng(len(self.weights)).standard_normal(shape, np.float32))

    def call(self, op, shape, *inputs, also=""):
        y = Value(f"v{len(self.lines)}", tuple(shape))
        self.lines.append(f"{y.name}{also} = {op}({', '.join(x.name for x in inputs)})")
        self.read.update(x.name for x in inputs)
        return y

    def axis(self, x):
        return self.rng.choice([*range(len(x.shape)), len(x.shape) - 1])

    def positive(self, shape):
        return self.call("Greater", shape, self.input(shape), self.constant(np.float32(0)))

    def partner(self, x):
        """Something that broadcasts with `x`, and the shape that they make."""

        def joint(y):
            rank = max(len(x.shape), len(y.shape))
            pairs = list(zip(*((1,) * (rank - len(v.shape)) + v.shape for v in (x, y))))
            return all(a == b or 1 in (a, b) for a, b in pairs) and [b if a == 1 else a for a, b in pairs]

        others = [y for y in self.values if y is not x and joint(y)]
        if others and self.rng.random() < 0.8:
            y = self.rng.choice(others)
        elif self.rng.random() < 0.3:
            y = self.weight(*(n if isinstance(n, int) else 1 for n in x.shape[-1:]))
        else:
            # The size "1" is 1 only at run time.
            y = self.input([self.rng.choice([n, n, 1, "1"]) for n in x.shape[self.rng.randrange(len(x.shape)) :]])
            return y, x.shape
        return y, joint(y)

    def unary(self, x):
        return self.call(self.rng.choice(["Tanh", "Neg", "Abs", "Relu", "Sigmoid", "Softsign"]), x.shape, x)

    def binary(self, x):
        y, shape = self.partner(x)
        return self.call(self.rng.choice(["Add", "Sub", "Sub", "Mul", "Max"]), shape, *self.rng.sample([x, y], 2))

    def where(self, x):
        y, shape = self.partner(x)
        return self.call("Where", shape, self.positive(x.shape[-1:]), x, y)

    def reduce(self, x):
        axes, keep = {self.axis(x) for _ in range(self.rng.choice([1, 1, 2]))}, self.rng.random() < 0.75
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keep or axis not in axes]
        op = self.rng.choice(["ReduceMean", "ReduceMax", "ReduceMin"])
        return self.call(f"{op}<keepdims = {int(keep)}>", shape, x, self.constant(sorted(axes)))

    def softmax(self, x):
        return self.call(f"{self.rng.choice(['Softmax', 'LogSoftmax'])}<axis = {self.axis(x)}>", x.shape, x)

    def transpose(self, x):
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        return self.call(f"Transpose<perm = {order}>", [x.shape[axis] for axis in order], x)

    def reshape(self, x):
        axis, shape = self.axis(x), x.shape
        if (others := [y for y in self.values if y.shape != shape and self.count(y) == self.count(x)]) and axis:
            like = self.rng.choice(others)
            return self.call("Reshape", like.shape, x, self.call("Shape", (), like))
        if axis:
            merged = f"({shape[axis - 1]})*({shape[axis]})"
            target = self.constant([0] * (axis - 1) + [-1])
            return self.call("Reshape", (*shape[: axis - 1], merged), x, target) if axis == len(shape) - 1 else None
        axis = self.rng.randint(0, len(shape))
        return len(shape) < 4 and self.call("Unsqueeze", (*shape[:axis], 1, *shape[axis:]), x, self.constant([axis]))

    def count(self, x):
        return np.prod([size_of(n, dict(zip(SYMBOLS, (101, 103, 107)))) for n in x.shape], dtype=float)

    def resized(self, x, axis, size):
        return (*x.shape[:axis], size, *x.shape[axis + 1 :])

    def slice(self, x):
        axis, far = self.axis(x), 2**63 - 1
        n = x.shape[axis]
        *cut, size = self.rng.choice(
            [(-1, -far, -1, n), (0, far, 2, f"(({n})+1)//2"), (-1, far, 1, 1), (-2, far, 1, f"min({n},2)")]
        )
        limits = (self.constant([each]) for each in (*cut[:2], axis, cut[2]))
        return self.call("Slice", self.resized(x, axis, size), x, *limits)

    def concat(self, x):
        axis, y = self.axis(x), self.rng.choice([y for y in self.values if y.shape == x.shape])
        return self.call(f"Concat<axis = {axis}>", self.resized(x, axis, f"2*({x.shape[axis]})"), x, y)

    def gather(self, x):
        axis, at = self.axis(x), self.rng.choices([0, -1], k=self.rng.choice([1, 2, 4]))
        return self.call(f"Gather<axis = {axis}>", self.resized(x, axis, len(at)), x, self.constant(at))

    def scatter(self, x):
        first = self.call("Gather", self.resized(x, 0, 1), self.unary(x), self.constant([0]))
        return self.call("ScatterND", x.shape, x, self.constant([[-1]]), first)

    def matmul(self, x):
        if len(x.shape) < 2:
            return None
        if isinstance(depth := x.shape[-1], int):
            right = self.weight(depth, self.rng.choice([1, 4, 19]))
        elif others := [y for y in self.values if y.shape[-2:-1] == (depth,) and y.shape[:-2] in ((), x.shape[:-2])]:
            right = self.rng.choice(others)
        else:
            right = self.input([depth, self.rng.choice([depth, "q", 1])])
        return self.call("MatMul", (*x.shape[:-1], right.shape[-1]), x, right)

    def cumsum(self, x):
        return self.call("CumSum", x.shape, x, self.constant(self.axis(x)))

    def top_k(self, x):
        axis = self.axis(x)
        return self.call(
            f"TopK<axis = {axis}>", self.resized(x, axis, 1), x, self.constant([1]), also=f", i{len(self.lines)}"
        )

    def expand(self, x):
        return len(x.shape) < 4 and self.call("Expand", (4, *x.shape), x, self.constant([4] + [1] * len(x.shape)))

    def compress(self, x):
        """The result is summed, since its length may be 0, which ONNX Runtime does not take everywhere."""
        axis = self.axis(x)
        kept = self.unary(self.call(f"Compress<axis = {axis}>", (), x, self.positive([x.shape[axis]])))
        return self.call("ReduceSum", self.resized(x, axis, 1), kept, self.constant([axis]))
