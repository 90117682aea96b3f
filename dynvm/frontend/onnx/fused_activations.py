"""The activation that a fused convolution or product names in an attribute."""

import functools
from collections.abc import Callable, Sequence

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import one_of
from dynvm.ops import activations
from dynvm.ops import elementwise as ew
from dynvm.ops.activations import Activation
from dynvm.ops.builder import Tensor

# Each activation, and its own names for its parameters, in the order in which a node lists them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Sequence[str]]] = {
    "": (lambda x: x, []),
    "Clip": (ew.clip, ["low", "high"]),
    "Elu": (activations.elu, ["alpha"]),
    "HardSigmoid": (activations.hard_sigmoid, ["slope", "offset"]),
    "HardSwish": (activations.hard_swish, []),
    "LeakyRelu": (activations.leaky_relu, ["slope"]),
    "ParametricSoftplus": (activations.scaled_softplus, ["outer", "inner"]),
    "Relu": (activations.relu, []),
    "ScaledTanh": (activations.scaled_tanh, ["outer", "inner"]),
    "Selu": (activations.selu, ["alpha", "gamma"]),
    "Sigmoid": (ew.sigmoid, []),
    "Softplus": (ew.softplus, []),
    "Softsign": (activations.softsign, []),
    "Tanh": (ew.tanh, []),
    "ThresholdedRelu": (activations.thresholded_relu, ["threshold"]),
}


def fused_activation(name: str, parameters: Sequence[float]) -> Activation:
    """The empty name is no activation. As in ONNX Runtime, one that takes no parameters ignores any."""
    function, names = _ACTIVATIONS[one_of(name, "activation", *_ACTIVATIONS)]
    if names and len(parameters) != len(names):
        raise ModelError(f"the activation {name} takes {len(names)} parameters, but has {len(parameters)}")
    return functools.partial(function, **dict(zip(names, parameters)))
