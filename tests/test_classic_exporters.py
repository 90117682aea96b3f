"""Models as skl2onnx and onnxmltools write them, beside ONNX Runtime. `make test-classic` installs the libraries."""

import os

import numpy as np
import pytest

from tests.support import assert_same, machine, oracle

if not os.environ.get("DYNVM_TEST_LONG"):
    pytest.skip("run it with `make test-classic`", allow_module_level=True)

lightgbm, xgboost, onnxmltools, skl2onnx = map(pytest.importorskip, ("lightgbm", "xgboost", "onnxmltools", "skl2onnx"))

from onnxmltools.convert.common.data_types import FloatTensorType  # noqa: E402
from sklearn import ensemble, gaussian_process, linear_model, neighbors, preprocessing, svm, tree  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 6)).astype(np.float32)
X[:, 5] = RNG.integers(0, 12, len(X))
VALUES = X[:, 0] * X[:, 1] + X[:, 2] + X[:, 5] % 3 + RNG.normal(size=len(X))
TWO = (VALUES > 1).astype(int)
THREE = np.array(["low", "middle", "high"])[np.digitize(VALUES, [0, 2])]
GAPS = np.where(RNG.random(X.shape) < 0.1, np.float32("nan"), X)
TRAINED = 400


def compare(proto, x, tolerance=1e-5):
    vm, expected = machine(proto), oracle(proto)
    for rows in x[TRAINED:], x[-1:]:
        feed = {proto.graph.input[0].name: rows}
        for actual, wanted in zip(vm.run(feed), expected(feed), strict=True):
            if isinstance(wanted, list):  # ZipMap gives a dictionary for each row.
                assert [list(row) for row in actual] == [list(row) for row in wanted]
                actual, wanted = (np.array([list(row.values()) for row in rows]) for rows in (actual, wanted))
            assert_same(actual, wanted, tolerance)


@pytest.mark.parametrize(
    "estimator, x, y",
    [
        (ensemble.RandomForestClassifier(30), X, TWO),
        (ensemble.ExtraTreesClassifier(20), X, THREE),
        (ensemble.GradientBoostingClassifier(n_estimators=20), X, TWO),
        (ensemble.GradientBoostingClassifier(n_estimators=10), X, THREE),
        (ensemble.AdaBoostClassifier(n_estimators=3), X, THREE),
        (ensemble.IsolationForest(n_estimators=2), X, TWO),
        (tree.DecisionTreeRegressor(), X, X[:, :2] * 2),
        (svm.SVC(probability=True), X, THREE),
        (svm.SVC(kernel="poly"), X, THREE),
        (svm.SVC(), X, TWO),
        (svm.LinearSVC(), X, TWO),
        (svm.SVR(), X, VALUES),
        (svm.OneClassSVM(), X, TWO),
        (make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()), X, THREE),
        (make_pipeline(preprocessing.OneHotEncoder(sparse_output=False), linear_model.Ridge()), X[:, 5:], VALUES),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), np.r_[X[:TRAINED, 5:], GAPS[TRAINED:, 5:]], VALUES),
        (make_pipeline(preprocessing.OrdinalEncoder(), linear_model.Ridge()), THREE[:, None].astype(object), VALUES),
        (neighbors.KNeighborsClassifier(3), X, THREE),
    ],
    ids=lambda each: None if isinstance(each, np.ndarray) else type(each).__name__,
)
def test_scikit_learn(estimator, x, y):
    estimator.fit(x[:TRAINED], y[:TRAINED])
    example = x[:1].astype(str) if x.dtype == object else x[:1]
    compare(skl2onnx.to_onnx(estimator, example, target_opset={"": 18, "ai.onnx.ml": 3}), x, 1e-4)


@pytest.mark.parametrize("option", ["decision_leaf", "decision_path"])
def test_the_way_that_a_sample_takes_through_a_forest(option):
    forest = ensemble.RandomForestClassifier(3, max_depth=4).fit(X[:TRAINED], THREE[:TRAINED])
    compare(skl2onnx.to_onnx(forest, X[:1], options={option: True, "zipmap": False}), X)


def test_distances_of_a_gaussian_process():
    x = X.astype(np.float64)
    process = gaussian_process.GaussianProcessRegressor(gaussian_process.kernels.RBF(), alpha=0.1, optimizer=None)
    compare(skl2onnx.to_onnx(process.fit(x[:TRAINED], VALUES[:TRAINED]), x[:1], options={"optim": "cdist"}), x)


@pytest.mark.parametrize("y", [VALUES, TWO, np.digitize(VALUES, [0, 2])], ids=["values", "two", "three"])
def test_boosting_with_missing_values_and_categories(y):
    kind = "Regressor" if y is VALUES else "Classifier"
    declared = [("x", FloatTensorType([None, X.shape[1]]))]
    light = getattr(lightgbm, f"LGBM{kind}")(n_estimators=15, min_child_samples=3, min_data_per_group=3, verbose=-1)
    light.set_params(n_jobs=1).fit(GAPS[:TRAINED], y[:TRAINED], categorical_feature=[5])
    compare(onnxmltools.convert_lightgbm(light, initial_types=declared), GAPS)
    extreme = getattr(xgboost, f"XGB{kind}")(n_estimators=15, n_jobs=1).fit(GAPS[:TRAINED], y[:TRAINED])
    compare(onnxmltools.convert_xgboost(extreme, initial_types=declared), GAPS)
