"""The table of every exported optimizer class, which parametrizes the tests that apply to all of them."""

import fused_optim as fo


class OptimizerFactory:
    """Creates an optimizer that is ready to step on parameters of any shape. `options` override `settings`."""

    def __init__(self, optimizer_class, *, first_update_step=1, **settings):
        """`first_update_step` is the first step that changes the weights, counted from 1."""
        self.optimizer_class, self.first_update_step, self.settings = optimizer_class, first_update_step, settings
        self.shaped_state_names = {
            name for name, kind in optimizer_class.state_kinds.items() if getattr(kind, "shape", None) is not None
        }
        self.__name__ = optimizer_class.__name__  # pytest's id of a parameter.

    def __call__(self, params, **options):
        return set_train_mode(self.optimizer_class(params, **self.settings | options))


class MuonFactory(OptimizerFactory):
    """Muon updates the matrices and AdamW the other parameters. Overrides select them, so the groups are unchanged."""

    def __call__(self, params, **options):
        params = list(params)
        groups = params if isinstance(params[0], dict) else [{"params": params}]
        groups = [group | {"params": list(group["params"])} for group in groups]
        tensors = [param for group in groups for param in group["params"]]
        matrices = [param for param in tensors if param.dim() >= 2]
        optimizer = super().__call__(groups, **{"use_muon": len(matrices) == len(tensors)} | options)
        if 0 < len(matrices) < len(tensors):
            optimizer.override(matrices, use_muon=True)
        return optimizer


def set_train_mode(optimizer):
    """Schedule-free optimizers step only after `train()`."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


# The settings give each optimizer at least one moment.
OPTIMIZERS = {
    "adamw": OptimizerFactory(fo.FusedAdamW, lr=1e-2),
    "lion": OptimizerFactory(fo.FusedLion, lr=1e-2, weight_decay=0.1),
    "sgd": OptimizerFactory(fo.FusedSGD, lr=1e-2, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "rmsprop": OptimizerFactory(fo.FusedRMSprop, lr=1e-3, momentum=0.9, centered=True),
    "adagrad": OptimizerFactory(fo.FusedAdagrad, lr=1e-2, initial_accumulator_value=0.1),
    "lamb": OptimizerFactory(fo.FusedLAMB, lr=1e-2),
    "lars": OptimizerFactory(fo.FusedLARS, lr=1.0, weight_decay=0.1),
    "novograd": OptimizerFactory(fo.FusedNovoGrad, lr=1e-1, weight_decay=0.01),
    "adam": OptimizerFactory(fo.FusedAdam, lr=1e-2),
    "nadam": OptimizerFactory(fo.FusedNAdam, lr=1e-2),
    "radam": OptimizerFactory(fo.FusedRAdam, lr=1e-2),
    "adamax": OptimizerFactory(fo.FusedAdamax, lr=1e-2),
    "adadelta": OptimizerFactory(fo.FusedAdadelta),
    "ademamix": OptimizerFactory(fo.FusedAdEMAMix, lr=1e-2, t_alpha=30, t_beta3=60),
    "stable_adamw": OptimizerFactory(fo.FusedStableAdamW, lr=1e-2),
    "schedule_free": OptimizerFactory(fo.FusedAdamWScheduleFree, lr=1e-2, warmup_steps=3, weight_decay=0.1),
    "prodigy": OptimizerFactory(fo.FusedProdigy, d0=1e-2, weight_decay=0.01),
    "adafactor": OptimizerFactory(fo.FusedAdafactor, lr=2e-2, relative_step=False, beta1=0.9, weight_decay=0.1),
    "came": OptimizerFactory(fo.FusedCAME, lr=1e-3, weight_decay=0.1),
    "sparse_adam": OptimizerFactory(fo.FusedSparseAdam, lr=1e-2),
    "muon": MuonFactory(fo.FusedMuon, lr=2e-2, as_matrices="flatten"),
    "soap": OptimizerFactory(fo.FusedSOAP, first_update_step=2, lr=1e-2, precondition_frequency=2, max_precond_dim=100),
    "galore": OptimizerFactory(fo.FusedGaLore, lr=1e-2, weight_decay=0.1, rank=4, update_proj_gap=3, scale=1.0),
    "apollo": OptimizerFactory(fo.FusedAPOLLO, lr=1e-2, weight_decay=0.1, rank=4, update_proj_gap=3),
}
# State with its own shape does not correspond to the parameter's elements, and makes the host read the step counts.
NAMES_WITHOUT_SHAPED_STATE = [name for name, factory in OPTIMIZERS.items() if not factory.shaped_state_names]

# Each kernel takes seconds to compile for the CUDA emulator. So under it, conftest.py skips the `cuda` variant of a
# test that is parametrized with any other entry of OPTIMIZERS.
EMULATED_NAMES = ("adamw", "lion", "sgd", "rmsprop", "adagrad", "lamb", "lars", "novograd")
