"""What both generators share: a graph is a seed and a set of steps, and any subset of its steps is a graph too.

Rounding must never tip a comparison. So inputs are small multiples of 1/4, a value is `exact` while only sums, choices
and views have made it, and only exact values are compared, sorted or rounded. That makes ties common, too.
"""

import random

import numpy as np

# For the three sizes of a graph's inputs: 1, and both sides of a vector's width.
SIZES = [(1, 1, 1), (2, 3, 5), (4, 4, 4), (17, 1, 9), (1, 33, 2), (3, 2, 16)]
EMPTY_SIZES = [(0, 3, 2), (2, 0, 1), (5, 1, 0)]
HARSH_SIZES = [(2, 3, 5), (1, 14, 17)]
LONG_SIZES = [(1 << 21, 2, 2), (2, 1 << 21, 2), (2, 2, 1 << 21)]
MOST_ELEMENTS = 200_000
LENGTHS = (1, 2, 2, 2, 3, 3, 3, 4, 4, 7)  # in steps: small graphs compile quickly
LONG = 18  # for two seeds in each hundred, since some mistakes of fusion need many readers


def quarters(shape, *seed):
    return (np.random.default_rng(seed).integers(-8, 9, shape) / 4).astype(np.float32)


class Plan:
    """A subclass has `first()`, which gives an input, and a method from a value to a value, or None, for each step."""

    STEPS = ()
    COSTLY = ()  # the steps that take long to compile, which only some graphs may take

    def grow(self, seed, keep=None):
        self.seed, self.rng = seed, random.Random(seed)
        made, rich = [self.first()], self.maybe(0.3)
        steps = [step for step in self.STEPS if rich or step not in self.COSTLY]
        length = LONG if seed % 100 in (10, 11) else self.pick(*LENGTHS)
        plan = [(self.pick(*steps), self.pick(1, 1, 1, 1, 2, 4)) for _ in range(length)]
        self.values, self.kept = list(made), [n for n in range(len(plan)) if keep is None or n in keep]
        self.steps, used = [plan[n][0] for n in self.kept], set()
        for position, (step, back) in enumerate(plan):
            self.rng, x = random.Random(f"{seed} {position}"), made[-min(back, len(made))]
            made.append(self.step(step, x) if position in self.kept else x)
            if made[-1] is not x and self.rng.random() < 0.9:
                used.add(x)
        return [x for x in dict.fromkeys(made) if x not in used or x is made[-1]]

    def step(self, name, x):
        y = getattr(self, name)(x) or x
        self.values.append(y)
        return y

    def inside(self, x, steps):
        """A few more steps, for a branch or a loop, whose values are not seen outside it."""
        outer, self.values = self.values, [*self.values, x]
        for name in self.rng.choices(steps, k=self.rng.randint(1, 2)):
            x = self.step(name, x)
        self.values = outer
        return x

    def pick(self, *choices):
        return self.rng.choice(choices)

    def maybe(self, chance=0.5):
        return self.rng.random() < chance

    def axis(self, x):
        return self.pick(*range(len(x.shape)), len(x.shape) - 1)

    def noise(self, *shape, scale=1):
        return (np.random.default_rng(self.rng.getrandbits(32)).standard_normal(shape) * scale).astype(np.float32)


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])
