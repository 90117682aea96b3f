"""State: an input that a stream feeds from one of the outputs of the call before."""

from dynvm.ir.frozen import Frozen


class State(Frozen):
    """The names of the two. The compiler finds out the rest."""

    input: str
    output: str
    axis: int | None = None  # along which it grows in place, if it does
    is_settled: bool = False  # whether some steps compute it afresh, and the others leave it as it is
    # The shape of the empty output, if any, by which those others say "as it is". It has None where a size may vary.
    placeholder: tuple[int | None, ...] | None = None
