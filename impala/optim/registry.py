"""Builds the optimiser that `optim.name` chooses."""

from collections.abc import Collection

import torch

from impala.config.schema import OptimConfig
from impala.optim.adam import Adam
from impala.optim.base import Optimizer, Parameters
from impala.optim.muon import Muon, MuonGroup, MuonRMSGroup
from impala.optim.rmsprop import RMSProp
from impala.optim.two_rates import TwoRates


def make_optimizer(
    config: OptimConfig,
    parameters: Parameters,
    matrices: Collection[str],
    dtype: torch.dtype,
    policy_head: Collection[str] = (),
) -> Optimizer:
    """`matrices` names the parameters that Muon steps, and `dtype` is what it orthogonalises them in."""
    if config.policy_lr_factor == 1:
        return _chosen_optimizer(config, parameters, matrices, dtype)
    head = {name: parameter for name, parameter in parameters.items() if name in policy_head}
    rest = {name: parameter for name, parameter in parameters.items() if name not in policy_head}
    return TwoRates(
        _chosen_optimizer(config, rest, matrices, dtype),
        _chosen_optimizer(config, head, matrices, dtype),
        config.policy_lr_factor,
    )


def _chosen_optimizer(
    config: OptimConfig, parameters: Parameters, matrices: Collection[str], dtype: torch.dtype
) -> Optimizer:
    match config.name:
        case "adam":
            return Adam(parameters, config.eps)
        case "rmsprop":
            return RMSProp(parameters, config.eps)
        case "muon":
            return Muon(parameters, matrices, config.eps, dtype, MuonGroup)
        case "muon-rms":
            return Muon(parameters, matrices, config.eps, dtype, MuonRMSGroup)
