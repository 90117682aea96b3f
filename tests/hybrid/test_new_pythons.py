"""What later Pythons added is refused with its line or read rightly, in hybrid script and in the Python front end."""

import runpy
import sys
import textwrap

import numpy as np
import pytest

import dynvm
from dynvm import ModelError, ScriptError, lang
from dynvm.hybrid.script import script
from tests.hybrid.running import run_compiled
from tests.support import assert_same, noise


def since(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"this is the syntax of Python 3.{minor}")


@pytest.fixture
def defined(tmp_path):
    def run(source):
        (tmp_path / "user.py").write_text(textwrap.dedent(source).lstrip(), "utf-8")
        return runpy.run_path(str(tmp_path / "user.py"), {"dv": lang, "script": script})

    return run


@pytest.mark.parametrize(
    ("source", "problem", "line"),
    [
        pytest.param("def f[T](x, out):\n out[0] = 1", "TypeVar", 1, marks=since(12)),
        pytest.param("def f[*T](x, out):\n out[0] = 1", "TypeVarTuple", 1, marks=since(12)),
        pytest.param("def f(x, out):\n type T = int", "TypeAlias", 2, marks=since(12)),
        pytest.param("def f(x, out):\n assert x[0], f'{\n x.size:5}'", "format specifications", 2, marks=since(12)),
        pytest.param("def f[T = int](x, out):\n out[0] = 1", "TypeVar", 1, marks=since(13)),
        pytest.param("def f(x, out):\n pass\n assert x[0], t'{x.size}'", "TemplateStr", 3, marks=since(14)),
        pytest.param("def f(x, out):\n try: pass\n except KeyError, OSError: pass", "Try", 2, marks=since(14)),
    ],
)
def test_new_syntax_is_refused_with_its_line(defined, source, problem, line):
    with pytest.raises(ScriptError, match=rf"has no {problem}\n  at .*user.py, line {line}: "):
        run_compiled(script(defined(source)["f"]), noise(2), noise(2))


@since(12)
def test_an_f_string_may_nest_quotes_and_span_lines(defined):
    source = """
    @script
    def kernel(x, out):
        assert x[0] > 0, f"{"no" if x.ndim else "#"} {{good}} in {
    x.size  # in the first column, where the function might seem to end
        } {f"{x.ndim}"}"
        out[0] = x[0]
    """
    kernel = defined(source)["kernel"]
    assert_same(run_compiled(kernel, np.float32([3, 4]), noise(1)), np.float32([3]))
    with pytest.raises(dynvm.DynvmError, match=r"^no \{good\} in 2 1$"):
        run_compiled(kernel, np.float32([-3, 4]), noise(1))


@since(14)
def test_the_annotations_of_a_script_are_never_evaluated(defined):
    source = """
    @script
    def double(value: Unknown) -> Unknown:
        return 2 * value

    @script
    def kernel(x: Unknown, out: Unknown[3]):
        out[0] = double(x[0])
    """
    assert_same(run_compiled(defined(source)["kernel"], np.float32([3]), noise(1)), np.float32([6]))


@since(14)
def test_nor_are_those_of_an_operator_or_of_a_plain_function(defined):
    source = """
    from dynvm import kernels as dk

    @dv.operator
    class Scale:
        by: Unknown

        def shape(self, x: Unknown):
            return x.shape

        def compute(self, at: Unknown, x: Unknown) -> Unknown:
            return x[at] * self.by

    @dv.function
    def scaled(x: dv.float32[None]):
        def element(i: Unknown):
            return x[i]

        return Scale(2)(x) + dk.compute(x.shape, element)
    """
    assert_same(defined(source)["scaled"](noise(5)), 3 * noise(5))


def test_an_annotation_means_what_it_did_at_the_definition(defined):
    source = """
    models = []
    for width in 2, 3:
        @dv.function
        def negate(x: dv.float32[width]):
            return -x

        models.append(negate)
    """
    for width, model in enumerate(defined(source)["models"], 2):
        assert_same(model(noise(width)), -noise(width))


@since(14)
def test_an_annotation_may_name_what_is_defined_later(defined):
    source = """
    def model():
        @dv.function
        def total(tree: Tree, x: dv.int64[None]) -> dv.int64[None]:
            x = x + tree.value
            return dv.cond(tree.children.length > 0, lambda: total(tree.children[0], x), lambda: x)

        class Tree(dv.Record):
            value: int
            children: list[Tree]

        return total, Tree
    """
    total, tree = defined(source)["model"]()
    assert_same(total(tree(1, [tree(2, [])]), np.int64([10])), np.int64([13]))


@since(14)
def test_an_annotation_that_names_nothing_is_refused_with_its_line(defined):
    model = defined("@dv.function\ndef model(x: dv.float32[n]):\n return x")["model"]
    with pytest.raises(ModelError, match=r"the parameter x of model.*name 'n' is not defined\n  at user.py, line 2"):
        dynvm.compile(model)


@since(12)
@pytest.mark.parametrize("head", ["\n@dv.function\ndef model[T]", "type T = int\n@dv.function\ndef model"])
def test_a_type_parameter_or_alias_is_no_annotation(defined, head):
    model = defined(f"pass\n{head}(x: T):\n return x")["model"]
    with pytest.raises(ModelError, match=r"the parameter x of model cannot be a T\n  at user.py, line 4"):
        dynvm.compile(model)
