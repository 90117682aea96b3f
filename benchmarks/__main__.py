"""`python -m benchmarks` prints every table of docs/performance.md that a CPU can give, and draws its chart."""

from pathlib import Path

from benchmarks import compare, crowding, dynamism, generation, start_up, tree_lstm

compare.main([], Path(__file__).parent.parent / "docs" / "performance.svg")
for measure in generation.main, dynamism.main, start_up.main, crowding.main, tree_lstm.main:
    print()
    measure()
