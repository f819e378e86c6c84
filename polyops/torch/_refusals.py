"""The errors that stand where a gradient would otherwise be lost."""

import torch

from polyops.errors import ArgumentError, StateError


def refuse_create_graph(op: str) -> None:
    """For the start of a backward pass, where grad mode is on only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise StateError(f"{op}: second derivatives are not supported, but backward got create_graph=True")


def out_error(op: str) -> ArgumentError:
    return ArgumentError(f"{op}: out= cannot be used when a tensor requires grad: leave it out, or detach")


def lost_gradient(op: str, name: str) -> ArgumentError:
    return ArgumentError(f"{op}: {name} requires grad, but this call has no gradient for it: detach it")
