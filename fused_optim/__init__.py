"""Fused optimizers for PyTorch, on CUDA and on the CPU."""

from fused_optim.amp.scaler import GradScaler
from fused_optim.integrations.dcp.reader import load_distributed_checkpoint
from fused_optim.integrations.install import install_integrations
from fused_optim.integrations.transformers.trainer import use_in_trainer
from fused_optim.matrix.function import matrix_function
from fused_optim.matrix.symmetric import symmetric_matmul
from fused_optim.optimizer import FusedOptimizer
from fused_optim.optimizers.adadelta import FusedAdadelta
from fused_optim.optimizers.adafactor import FusedAdafactor
from fused_optim.optimizers.adagrad import FusedAdagrad
from fused_optim.optimizers.adam import FusedAdam, FusedAdamW
from fused_optim.optimizers.adamax import FusedAdamax
from fused_optim.optimizers.ademamix import FusedAdEMAMix
from fused_optim.optimizers.apollo import FusedAPOLLO
from fused_optim.optimizers.came import FusedCAME
from fused_optim.optimizers.galore import FusedGaLore
from fused_optim.optimizers.lamb import FusedLAMB
from fused_optim.optimizers.lars import FusedLARS
from fused_optim.optimizers.lion import FusedLion
from fused_optim.optimizers.muon import FusedMuon
from fused_optim.optimizers.muon_groups import muon_groups
from fused_optim.optimizers.nadam import FusedNAdam
from fused_optim.optimizers.novograd import FusedNovoGrad
from fused_optim.optimizers.prodigy import FusedProdigy
from fused_optim.optimizers.radam import FusedRAdam
from fused_optim.optimizers.rmsprop import FusedRMSprop
from fused_optim.optimizers.schedule_free import FusedAdamWScheduleFree
from fused_optim.optimizers.sgd import FusedSGD
from fused_optim.optimizers.soap import FusedSOAP
from fused_optim.optimizers.sparse_adam import FusedSparseAdam
from fused_optim.optimizers.stable_adamw import FusedStableAdamW
from fused_optim.options.spec import OptionSpec
from fused_optim.rule import AtRate, StateKind
from fused_optim.state.schema import STATE_FORMATS
from fused_optim.step.clip import clip_grad_norm_

__all__ = [
    "STATE_FORMATS",
    "AtRate",
    "FusedAPOLLO",
    "FusedAdEMAMix",
    "FusedAdadelta",
    "FusedAdafactor",
    "FusedAdagrad",
    "FusedAdam",
    "FusedAdamW",
    "FusedAdamWScheduleFree",
    "FusedAdamax",
    "FusedCAME",
    "FusedGaLore",
    "FusedLAMB",
    "FusedLARS",
    "FusedLion",
    "FusedMuon",
    "FusedNAdam",
    "FusedNovoGrad",
    "FusedOptimizer",
    "FusedProdigy",
    "FusedRAdam",
    "FusedRMSprop",
    "FusedSGD",
    "FusedSOAP",
    "FusedSparseAdam",
    "FusedStableAdamW",
    "GradScaler",
    "OptionSpec",
    "StateKind",
    "clip_grad_norm_",
    "load_distributed_checkpoint",
    "matrix_function",
    "muon_groups",
    "symmetric_matmul",
    "use_in_trainer",
]

install_integrations()
