"""What hybrid script cannot compile is refused with its source line."""

import runpy
import textwrap

import pytest

from dynvm.errors import ScriptError
from dynvm.hybrid.lowering import lower_script
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import buffer
from dynvm.ir.dtypes import float32, pointer_to
from dynvm.ir.exprs import Var
from dynvm.ir.sizes import Symbol

HEAD = """from dynvm.hybrid.intrinsics import *
from dynvm.hybrid.script import script
@script
def kernel(x, out):
"""

# The line to blame is marked with `#!`.
REFUSED = [
    ("pass\ny = [1, 2] #!", "has no List"),
    ("y = x[0] ** 2 #!", "has no Pow"),
    ("f = lambda: 1 #!", "has no Lambda"),
    ("import os #!", "has no Import"),
    ("raise ValueError #!", "has no Raise"),
    ("try: #!\n  pass\nfinally:\n  pass", "has no Try"),
    ("for i in range(3): #!\n  pass\nelse:\n  pass", "no `else` on a loop"),
    ("assert x[0], f'{x.size:5}' #!", "no format specifications"),
    ("assert x[0], f'{x.size=}' #!", "no format specifications"),
    ("out[0] = max(i async for i in range(2)) #!", "no `async for`"),
    ("t = allocate(**x) #!", r"no `\*\*` in a call"),
    ("if x[0]:\n  abs = 1\nt = max(abs for i in (1, 2)) #!", "`abs` is not defined on every path"),
    ("x[0] = 1 #!", "an input can only be read"),
    ("out[0, 1] = 1 #!", "2 indices for a tensor of rank 1"),
    ("out[x[0]] = 1 #!", "an index must be an integer"),
    ("out[0] = x.size / 2 #!", "`/` needs floats"),
    ("return x[0] #!", "returns nothing"),
    ("if x[0]:\n  y = 1\nout[0] = y #!", "`y` is not defined on every path"),
    ("for i in range(x.size):\n  pass\nout[0] = i #!", "`i` is not defined on every path"),
    ("t = 0\nfor i in range(x.size):\n  t += x[i] #!", "`t` is int64 but is given float32"),
    ("t = ()\nfor i in range(x.size): #!\n  t += (i,)", "must be a number"),
    ("for v in x: #!\n  pass", "loop over a `range` instead"),
    ("for i in range(x[0]): #!\n  pass", "the limit of a range must be an integer, not a number of type float32"),
    ("for i in range(0, x.size, 0): #!\n  pass", "cannot be 0"),
    ("for i in const_range(2):\n  if x[i]: #!\n    break", "unrolled cannot be left"),
    ("t = 0\nfor i in parallel(9, cost=1): #!\n  t += 1", "parallel loop cannot assign `t`"),
    ("t = 0\nwhile t < 3:\n  for i in parallel(9, cost=1): #!\n    t += 1", "parallel loop cannot assign `t`"),
    ("for i in parallel(9, cost=1):\n  if x[i]:\n    break #!", "`parallel` loop has no `break`"),
    ("for i in vectorize(9):\n  if x[i]:\n    continue #!", "`vectorize` loop has no `continue`"),
    ("for i in parallel(9, cost=1):\n  return #!", "cannot return from inside a `parallel` loop"),
    ("t = allocate((1,), 'complex64') #!", "complex64"),
    ("if x[0]:\n  kernel(x, out) #!", "recursion must end at compile time"),
]


def lower(kernel):
    shape, kind = (Symbol("n"),), pointer_to(float32)
    return lower_script(kernel, buffer(Var("x", kind), shape, writable=False), buffer(Var("out", kind), shape))


@pytest.mark.parametrize(("body", "problem"), REFUSED)
def test_a_refusal_names_the_problem_and_the_line(tmp_path, body, problem):
    path, source = tmp_path / "user.py", HEAD + textwrap.indent(body, "    ") + "\n"
    path.write_text(source)
    ((number, line),) = [pair for pair in enumerate(source.split("\n"), 1) if pair[1].endswith("#!")]
    with pytest.raises(ScriptError, match=problem) as caught:
        lower(runpy.run_path(str(path))["kernel"])
    assert str(caught.value).split("\n")[1] == f"  at {path}, line {number}: {line.strip()}"


def test_a_helper_cannot_return_from_a_loop():
    @script
    def find(x):
        for i in range(x.size):
            if x[i]:
                return i
        return -1

    @script
    def kernel(x, out):
        out[0] = find(x)

    with pytest.raises(ScriptError, match=r"(?s)a helper cannot return from inside a loop.*: return i"):
        lower(kernel)


def test_a_script_needs_its_source():
    names = {}
    exec(compile("def kernel(x, out): pass", "<nowhere>", "exec"), names)
    with pytest.raises(ScriptError, match="the source of kernel cannot be found"):
        lower(script(names["kernel"]))
