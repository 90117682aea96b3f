"""Random ONNX graphs that also hold what exporters write for real models, with near misses that no rewrite may take."""

import numpy as np

from tests.fuzz.onnx_graphs import FAR, OnnxGraph, Value, resized

PATTERNS = ("attention", "attention", "layer_norm", "gelu", "residual", "residual", "recurrence", "quantised", "linear")


class ExportedGraph(OnnxGraph):
    STEPS = (*OnnxGraph.STEPS, *PATTERNS, "detail")
    COSTLY = (*PATTERNS, "detail", "matmul", "top_k", "nonzero", "compress", "branch", "loop", "sequence")

    def tokens(self, x):
        """`x`, if it is [batch, time, a fixed number of channels]."""
        if len(x.shape) == 3 and isinstance(x.shape[-1], int):
            return x
        return self.input([self.pick(1, "p"), self.pick("q", "q", "r", 5), self.pick(4, 8, 19, 32)])

    def image(self, x):
        if len(x.shape) == 4 and isinstance(x.shape[1], int):
            return x
        return self.input([self.pick(1, 1, "p"), self.pick(1, 3, 8, 16, 20, 32, 64), self.pick("q", "q", 7), "r"])

    def either_way(self, op, x, y):
        return self.call(op, x.shape, *self.rng.sample([x, y], 2))

    def dense(self, x, width):
        depth, shape = x.shape[-1], (*x.shape[:-1], width)
        if len(x.shape) == 2 and self.maybe():
            op = f"Gemm<transB = 1, alpha = {self.pick(1.0, 1.0, 0.5)}>"
            return self.call(op, shape, x, self.weight(width, depth, scale=depth**-0.5), self.weight(width))
        y = self.call("MatMul", shape, x, self.weight(depth, width, scale=depth**-0.5))
        return self.either_way("Add", y, self.weight(width)) if self.maybe(0.7) else y

    def linear(self, x):
        x = self.tokens(x)
        y = self.dense(self.pick(self.gelu, self.unary)(self.dense(x, self.pick(8, 33, 64))), x.shape[-1])
        return self.either_way("Add", y, x)

    def attention(self, x):
        x, heads, width = self.tokens(x), self.pick(1, 2, 3), self.pick(1, 4, 8, 16, 20, 32)
        memory = x if self.maybe(0.7) else self.input([x.shape[0], "r", 8])
        (batch, time, _), span = x.shape, memory.shape[1]

        def by_head(source, y, *order):
            target = [0, 0, heads, self.pick(width, -1)]
            if self.maybe():
                target = self.call("Concat<axis = 0>", (), self.size(source, 0), self.size(source, 1), target[2:])
            return self.permute(self.call("Reshape", (*source.shape[:2], heads, width), y, target), *order)

        if memory is x and self.maybe(0.3):
            joined = self.dense(x, 3 * heads * width)
            q, k, v = self.call("Split<axis = -1, num_outputs = 3>", (), joined, outputs=3)
        else:
            q, k, v = (self.dense(source, heads * width) for source in (x, memory, memory))
        q, v = by_head(x, q, 0, 2, 1, 3), by_head(memory, v, 0, 2, 1, 3)
        k = by_head(memory, k, 0, 2, 3, 1) if self.maybe() else self.permute(by_head(memory, k, 0, 2, 1, 3), 0, 1, 3, 2)
        scaling = self.pick("scores", "divided", "queries", "both", "none")
        if scaling in ("queries", "both"):
            q = self.either_way("Mul", q, width**-0.25)
            k = self.same("Mul", k, width**-0.25) if scaling == "both" else k
        scores = self.call("MatMul", (batch, heads, time, span), q, k)
        if scaling in ("scores", "divided"):
            scores = self.same("Div", scores, width**0.5) if scaling == "divided" else self.same("Mul", scores, -0.3)
        weights = self.same(f"Softmax<axis = {self.pick(-1, -1, -1, 3, 3, 2)}>", self.masked(scores))
        if self.maybe(0.15):
            weights = self.same("Where", self.same("IsNaN", weights), 0.0, weights)
        mixed = self.permute(self.call("MatMul", q.shape, weights, v), 0, 2, 1, 3)
        y = self.call("Reshape", (batch, time, heads * width), mixed, [0, 0, -1])
        if self.maybe(0.15):  # the weights are wanted too
            y = self.same("Add", y, self.call("ReduceMax<keepdims = 0>", (), weights))
        return y

    def masked(self, scores):
        (batch, heads, time, span), lowest = scores.shape, float(np.finfo(np.float32).min)
        shape = self.pick((batch, 1, 1, span), (batch, 1, time, span), (time, span), (heads, time, span), (time, 1))
        match self.pick("none", "bias", "added", "filled", "causal"):
            case "bias":
                return self.either_way("Add", scores, self.input(shape))
            case "added":
                hidden = self.same("Cast<to = 1>", self.positive(self.input(shape)))
                return self.either_way("Add", scores, self.same("Mul", hidden, self.pick(-100.0, lowest)))
            case "filled":
                return self.call(
                    "Where", scores.shape, self.positive(self.input(shape)), scores, self.pick(-1e4, lowest)
                )
            case "causal":
                sizes = self.call("Shape<start = 2>", (), scores)
                wall = self.call("Trilu", (), self.call("Expand", (), np.full((1, 1), -np.inf, np.float32), sizes), 1)
                return self.same("Add", scores, wall)
        return scores

    def layer_norm(self, x):
        x = x if isinstance(x.shape[-1], int) else self.tokens(x)
        gain, bias, epsilon = self.weight(x.shape[-1]), self.weight(x.shape[-1]), self.pick(1e-3, 0.1)
        if self.maybe(0.25):
            return self.same(f"LayerNormalization<epsilon = {epsilon}>", x, gain, bias)
        axes = [self.pick(-1, -1, -1, self.axis(x))]
        centred = self.same("Sub", x, self.same("ReduceMean", x, axes)) if self.maybe(0.8) else x
        squares = self.same("Pow", centred, 2.0) if self.maybe() else self.same("Mul", centred, centred)
        spread = self.same("Sqrt", self.either_way("Add", self.same("ReduceMean", squares, axes), epsilon))
        y = (
            self.same("Div", centred, spread)
            if self.maybe()
            else self.same("Mul", centred, self.same("Reciprocal", spread))
        )
        return self.either_way("Add", self.either_way("Mul", y, gain), bias)

    def gelu(self, x):
        if self.maybe(0.2):
            return self.same(f'Gelu<approximate = "{self.pick("none", "tanh")}">', x)
        if self.maybe():
            step = self.same("Erf", self.same(*self.pick(("Div", x, 2**0.5), ("Mul", x, 0.5**0.5), ("Div", x, 1.5))))
        else:
            cubic = self.either_way("Add", x, self.either_way("Mul", self.same("Pow", x, 3.0), 0.044715))
            step = self.same("Tanh", self.either_way("Mul", cubic, 0.7978846))
        a, b = self.rng.sample([x, self.either_way("Add", step, 1.0)], 2)
        return self.either_way("Mul", self.either_way("Mul", a, self.pick(0.5, 0.5, 0.4)), b)

    def conv(self, x, filters, window=3, stride=1, groups=1, dilation=1):
        (batch, channels, *extents), reach = x.shape, window // 2 * dilation
        weights = self.noise(filters, channels // groups, window, window)
        if self.seed % 8 == 1:  # whole numbers, whose sums must be exact
            weights = self.constant(np.rint(weights))
        else:
            weights = self.constant(weights * np.float32((channels / groups) ** -0.5 / window))
        pads = self.pick([reach] * 4, [reach] * 4, [reach] * 4, [0, 0, 2 * reach, 2 * reach])
        op = f"Conv<pads = {pads}, strides = {[stride] * 2}, dilations = {[dilation] * 2}, group = {groups}>"
        shape = batch, filters, *(n if stride == 1 else f"(({n})+1)//2" for n in extents)
        y = self.call(op, shape, x, weights, *[self.weight(filters)] * self.pick(0, 1))
        if self.maybe(0.3):
            moments = self.weight(filters), np.abs(self.noise(filters)) + 1
            y = self.same("BatchNormalization", y, self.weight(filters), self.weight(filters), *moments)
        return y

    def residual(self, x):
        x, stride = self.image(x), self.pick(1, 1, 1, 2)
        channels = x.shape[1]
        filters = self.pick(channels, channels, 16, 24, 64)
        groups = self.pick(1, 1, 1, channels) if filters == channels else 1
        y = self.conv(x, filters, 3, stride, groups, self.pick(1, 1, 1, 2))
        y = self.pick(self.unary, lambda y: self.same("Relu", y), lambda y: self.same("Clip", y, 0.0, 6.0))(y)
        if self.maybe():
            y = self.conv(y, filters, self.pick(1, 3, 3, 5))
        y = self.either_way("Add", y, x if y.shape == x.shape else self.conv(x, filters, 1, stride))
        return self.same("Relu", y) if self.maybe() else y

    def detail(self, x):
        """What lies between the convolutions of a vision model."""
        x = self.conv(self.image(x), 8, self.pick(1, 3))
        doubled = *x.shape[:2], *(f"2*({n})" for n in x.shape[2:])
        match self.pick("gate", "pool", "resize", "transposed"):
            case "gate":
                means = self.call("GlobalAveragePool", (*x.shape[:2], 1, 1), x)
                return self.either_way("Mul", x, self.same("HardSigmoid", self.conv(means, 8, 1)))
            case "pool":
                return self.same(f"{self.pick('Max', 'Average')}Pool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>", x)
            case "resize":
                op = f'Resize<mode = "{self.pick("nearest", "linear")}">'
                return self.call(op, doubled, x, None, np.float32([1, 1, 2, 2]))
        window, padding = self.pick((2, ""), (3, ", pads = [1, 1, 0, 0]"))
        op = f"ConvTranspose<strides = [2, 2]{padding}>"
        return self.call(op, doubled, x, self.weight(8, 8, window, window, scale=0.3))

    def recurrence(self, x):
        x, width = self.tokens(x), self.pick(4, 16, 19)
        if self.maybe(0.3):
            op, gates = self.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
            direction, ways = self.pick(("forward", 1), ("reverse", 1), ("bidirectional", 2))
            weights = [self.weight(ways, gates * width, n, scale=0.2) for n in (x.shape[-1], width)]
            op, bias = f'{op}<hidden_size = {width}, direction = "{direction}">', self.weight(ways, 2 * gates * width)
            return self.call(op, (x.shape[0], ways, x.shape[1], width), x, *weights, bias)

        def body(counter, state):
            at = self.pick(counter, counter, counter, self.call("Sub", (), -1, counter), 0)
            if self.maybe(0.8):
                step = self.call("Gather", x.shape[1:], x, at)
            else:
                rest = self.call("Slice", (), x, self.call("Unsqueeze", (), at, [0]), [FAR])
                step = self.call("Gather", x.shape[1:], rest, 0)
            given = self.dense(self.unary(step) if self.maybe(0.3) else step, width)
            new = self.same("Tanh", self.either_way("Add", given, self.dense(state, width)))
            return [new, self.pick(new, new, given)]

        trips, length = self.call("Squeeze", (), self.size(x, 0)), x.shape[0]
        if self.maybe(0.3):  # it stops short of the input's end
            trips, length = self.call("Min", (), trips, 2), f"min({length},2)"
        last, every = self.repeat(trips, self.input([x.shape[1], width]), body, 2)
        return self.pick(last, Value(every.name, (length, *last.shape)))

    def quantised(self, x):
        """Weights of 7 bits, since ONNX Runtime saturates sums of pairs on processors without VNNI."""
        x, width = self.exactly(self.tokens(x)), self.pick(1, 8, 19, 48)
        shape, (codes, scale, zero) = resized(x.shape, 2, width), self.call("DynamicQuantizeLinear", (), x, outputs=3)
        each, signed = self.pick((), (width,)), self.maybe(0.7)
        weights = np.clip(self.noise(x.shape[-1], width, scale=30), -60, 60)
        weights, offset = (weights.astype(np.int8), np.zeros(each, np.int8))
        if not signed:
            weights, offset = (weights + 60).astype(np.uint8), np.full(each, 60, np.uint8)
        sums = self.call("Cast<to = 1>", shape, self.call("MatMulInteger", (), codes, weights, zero, offset))
        y = self.either_way("Mul", sums, self.same("Mul", scale, np.abs(self.noise(*each, scale=0.01))))
        return self.either_way("Add", y, self.weight(width)) if self.maybe() else y
