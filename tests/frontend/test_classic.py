"""The operators of `ai.onnx.ml` other than trees, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

import dynvm
from tests.frontend.classic import agrees, node, samples, side_by_side
from tests.support import assert_same, launches, machine, noise, oracle

FEEDS = [{"x": noise(rows, 3)} for rows in (9, 1, 40)]
WORDS = np.array([["cat", "émeu"], ["", "unheard of"], ["dog", "cat"]], object)


def numbers(count, seed=0):
    return noise(count, seed=seed).tolist()


def test_linear_models():
    def classifier(rows, transform, **labels):
        weights = {"coefficients": numbers(3 * rows), "intercepts": numbers(rows)}
        return node("LinearClassifier", "x", post_transform=transform, **weights, **labels)

    near_half = {"coefficients": [0.05, -0.02, 0.03], "intercepts": [0.7]}
    nodes = [
        classifier(1, "NONE", classlabels_ints=[5, 7]),
        classifier(1, "LOGISTIC", classlabels_strings=["no", "yes"]),
        classifier(3, "SOFTMAX", classlabels_strings=["b", "a", "c"]),
        node("LinearRegressor", "x", targets=3, coefficients=[0.0] * 3 + numbers(6), post_transform="SOFTMAX_ZERO"),
        node("LinearRegressor", "x", post_transform="PROBIT", **near_half),
    ]
    vm = agrees(nodes, *FEEDS, tolerance=1e-4)
    with pytest.raises(dynvm.ShapeError, match="must have"):
        vm(noise(2, 4))


def test_support_vector_machines():
    def svm(op, kind, **attributes):
        shared = {"support_vectors": numbers(18), "kernel_params": [0.3, 0.5, 3.0]}
        return node(op, "x", kernel_type=kind, **shared, **attributes)

    three = {"vectors_per_class": [1, 3, 2], "coefficients": numbers(12), "rho": [0.1, -0.2, 0.05]}
    two = {"vectors_per_class": [2, 4], "coefficients": numbers(6), "rho": [0.1], "classlabels_strings": ["n", "y"]}
    calibration = {"prob_a": [-2.0, -3.0, -1.5], "prob_b": [0.1, 0.0, -0.3]}
    nodes = [
        svm("SVMClassifier", "RBF", classlabels_ints=[4, 2, 3], **three, **calibration),
        svm("SVMClassifier", "RBF", classlabels_ints=[4, 2, 3], **three),
        svm("SVMClassifier", "POLY", **two),
        svm("SVMRegressor", "SIGMOID", n_supports=6, coefficients=numbers(6), rho=[0.2], one_class=1),
        node(
            "SVMClassifier", "x", coefficients=numbers(6), rho=[0.1], classlabels_ints=[1, 2], kernel_params=[0.0] * 3
        ),
        node("CDist", "x", "x", domain="com.microsoft", metric="sqeuclidean"),
    ]
    agrees(nodes, *FEEDS)


def test_preparing_numbers():
    nodes = [
        node("Scaler", "x", offset=numbers(3), scale=numbers(3, 1)),
        node("Scaler", "whole", offset=[1.5], scale=[2.0]),
        node("Imputer", "gaps", imputed_value_floats=numbers(5), replaced_value_float=np.nan),
        node("Imputer", "whole", imputed_value_int64s=[9], replaced_value_int64=2),
        *(node("Normalizer", "x", norm=norm) for norm in ("MAX", "L1", "L2")),
        node("Binarizer", "x", threshold=0.25),
        node("ArrayFeatureExtractor", "x", "whole"),
        node("FeatureVectorizer", "x", "gaps", inputdimensions=[4, 2]),
    ]
    x = np.float32([[0, 0, 0], [-3, -1, -2], [0.25, -4, 2]])
    agrees(nodes, {"x": x, "gaps": samples(3), "whole": np.int64([[2, 0], [1, 2]])})


def test_encoders():
    names = ["dog", "cat", "émeu"]
    extremes = [2**63 - 1, -(2**63), 3, 40, 7]
    nodes = [
        node("OneHotEncoder", "words", cats_strings=names),
        node("OneHotEncoder", "reals", cats_int64s=[2, 0, 1]),
        node(
            "CategoryMapper", "words", cats_strings=names, cats_int64s=[4, 5, 6], default_int64=-7, default_string="?"
        ),
        node(
            "CategoryMapper", "whole", cats_strings=names, cats_int64s=[3, 5, 3], default_int64=-7, default_string="?"
        ),
        node("LabelEncoder", "words", keys_strings=names, values_strings=["a", "b", "dog"]),
        node("LabelEncoder", "whole", keys_int64s=extremes, values_floats=numbers(5)),
        node("LabelEncoder", "reals", keys_floats=[np.nan, 0.0, 1.5], values_int64s=[1, 2, 3]),
        node(
            "LabelEncoder",
            "words",
            keys_strings=names,
            values_tensor=from_array(np.int16([1, 2, 3])),
            default_tensor=from_array(np.int16([42])),
        ),
    ]
    feed = {"words": WORDS, "whole": np.int64([*extremes, 5, 0, -1]), "reals": np.float32([1.5, -0.0, 2, 9])}
    vm = agrees(nodes, feed, version=4)
    assert vm.run(feed | {"reals": np.float32([np.nan])})[6].tolist() == [1]


def test_the_first_label_encoder_maps_both_ways():
    nodes = [
        node("LabelEncoder", x, classes_strings=["dog", "cat"], default_int64=-1, default_string="?") for x in "ab"
    ]
    agrees(nodes, {"a": WORDS, "b": np.int64([1, 2, 0, -1])}, version=1)


def test_a_missing_value_is_not_the_category_zero():
    """ONNX Runtime agrees only on x86, whose cast of NaN gives the lowest integer."""
    feed = {"x": np.float32([np.nan, 0, 1])}
    nodes = [
        node("OneHotEncoder", "x", cats_int64s=[0, 1]),
        node("Cast", "x", outputs=["whole"], domain="", to=7),
        node("OneHotEncoder", "whole", cats_int64s=[0, 1]),
        node("LabelEncoder", "whole", keys_int64s=[0, 1], values_int64s=[5, 6]),
    ]
    direct, _, after_a_cast, labels = machine(side_by_side(nodes, feed)).run(feed)
    assert direct.tolist() == after_a_cast.tolist() == [[0, 0], [1, 0], [0, 1]]
    assert labels.tolist() == [-1, 5, 6]


def test_an_unknown_category_is_an_error_unless_zeros_are_asked_for():
    vm = agrees([node("OneHotEncoder", "x", cats_int64s=[3, 1], zeros=0)], {"x": np.int64([1, 3])})
    with pytest.raises(dynvm.DataError, match="none of the encoder's categories"):
        vm(np.int64([1, 2]))


def test_a_linear_model_picks_the_weights_of_one_hot_features():
    nodes = [
        node("OneHotEncoder", "a", outputs=["hot_a"], cats_int64s=[0, 3, 6]),
        node("OneHotEncoder", "b", outputs=["hot_b"], cats_strings=["cat", "dog"]),
        node("Concat", "hot_a", "hot_b", outputs=["hot"], domain="", axis=-1),
        node("Flatten", "hot", outputs=["flat"], domain=""),
        node("Concat", "flat", "x", outputs=["all"], domain="", axis=1),
        node("LinearRegressor", "all", targets=2, coefficients=numbers(16), intercepts=numbers(2)),
    ]
    feed = {"a": np.int64([[3], [4], [6]]), "b": WORDS[:, :1], "x": noise(3, 3)}
    proto = side_by_side(nodes, feed)
    del proto.graph.output[:-1]
    for declared, array in zip(proto.graph.input, feed.values()):
        declared.type.tensor_type.shape.dim[1].dim_value = array.shape[1]
    vm = machine(proto)
    assert_same(vm.run(feed), oracle(proto)(feed))
    assert not any("indicators" in title for title in launches(dynvm.compile(proto)))


@pytest.mark.parametrize(
    "malformed, problem",
    [
        (node("LinearRegressor", "x", targets=2, coefficients=[1.0] * 3), "cannot be shared among 2"),
        (node("LinearClassifier", "x", coefficients=[1.0] * 3, intercepts=[0.0]), "class labels must be given"),
        (node("LabelEncoder", "x", keys_int64s=[1], values_int64s=[1]), "float32, but the keys are int64"),
        (node("LabelEncoder", "x", keys_floats=[1.0], values_int64s=[1, 2]), "1 keys, but 2 values"),
        (node("Normalizer", "x", norm="L3"), "norm = 'L3'"),
        (node("SVMRegressor", "x", coefficients=[1.0] * 3), "0 intercepts, but needs 1"),
    ],
)
def test_malformed_models_are_refused(malformed, problem):
    with pytest.raises(dynvm.DynvmError, match=problem):
        dynvm.compile(side_by_side([malformed], FEEDS[0]))
