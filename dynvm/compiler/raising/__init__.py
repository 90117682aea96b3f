"""Raises spelled-out attention, normalisations and activations to the operators of `dynvm.ops`."""
