"""Asks the agents what their parameters are for, and names those parameters as a checkpoint does."""

from collections.abc import Container

from torch import Tensor, nn

from impala.nets.agent import Agent


def agents_in(net: nn.Module) -> list[Agent]:
    """An algorithm may hold more agents than the one that acts, such as a target network."""
    return [module for module in net.modules() if isinstance(module, Agent)]


def trained_parameters(net: nn.Module, among: Container[Tensor] | None = None) -> dict[str, Tensor]:
    """Return by name the parameters that training changes, or only those of them that are `among` some others."""
    found: dict[str, Tensor] = {}
    for name, parameter in net.named_parameters():
        if parameter.requires_grad and (among is None or parameter in among):
            found[name] = parameter
    return found


def hidden_matrices(net: nn.Module) -> tuple[str, ...]:
    """Name the matrices that suit Muon."""
    matrices: set[Tensor] = set()
    for agent in agents_in(net):
        matrices |= agent.hidden_matrices()
    return tuple(trained_parameters(net, among=matrices))


def bounded_weights(net: nn.Module) -> tuple[str, ...]:
    """Name the matrices that stay small unless training has diverged."""
    matrices: set[Tensor] = {parameter for parameter in net.parameters() if parameter.ndim > 1}
    for agent in agents_in(net):
        matrices -= agent.unbounded_parameters()
    return tuple(trained_parameters(net, among=matrices))
