"""What each operator means, one module per family: the primitives, and the functions composed from them.

Start with `primitive`, which is what an operator must say about itself, and `builder`, which adds one to a graph.
`conditions` has the common checks of sizes. `branching`, `looping`, `lists` and `objects` build what is no arithmetic,
and `custom` and `formulas` hold users' own operators.
"""
