"""Tensor expressions and schedules as users write them. `dynvm.kernels` is the public face, and `te` does the work.

`formulas` of `scalars` make arrays, `definitions` finds the stages behind those, `schedules` arranges their loops, and
`api.schedules` compiles the result.
"""
