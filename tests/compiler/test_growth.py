"""State grows in place where its present is its past with more rows."""

import attrs

from dynvm.compiler.passes.growth import grow_state_in_place
from dynvm.ir.graph_text import format_function
from dynvm.ir.states import State
from tests.compiler.texts import parsed, rewrites


def grown(function):
    return grow_state_in_place(attrs.evolve(function, state=(State("past", "present"),)))
