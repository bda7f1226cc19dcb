"""Builds the optimiser that `optim.name` chooses."""

from collections.abc import Collection

import torch

from impala.config.schema import OptimConfig
from impala.optim.adam import Adam
from impala.optim.base import Optimizer, Parameters
from impala.optim.muon import Muon, MuonGroup, MuonRMSGroup
from impala.optim.rmsprop import RMSProp


def make_optimizer(
    config: OptimConfig, parameters: Parameters, matrices: Collection[str], dtype: torch.dtype
) -> Optimizer:
    """`matrices` names the parameters that Muon steps, and `dtype` is what it orthogonalises them in."""
    match config.name:
        case "adam":
            return Adam(parameters, config.eps)
        case "rmsprop":
            return RMSProp(parameters, config.eps)
        case "muon":
            return Muon(parameters, matrices, config.eps, dtype, MuonGroup)
        case "muon-rms":
            return Muon(parameters, matrices, config.eps, dtype, MuonRMSGroup)
