"""Runs an optimizer together with an fp64 reference, and compares them.

After each comparison the reference adopts the optimizer's values, so the tolerances cover a single rounding.
"""

from dataclasses import dataclass, field

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import assert_identical
from tests.support.optimizers import set_train_mode
from tests.support.training import get_params

# The largest spacing between adjacent codes, relative to the tensor's maximum absolute value.
CODE_SPACINGS = {
    "fp32": 1e-5,
    "bf16": 2**-7,
    "fp16": 2**-10,
    "int8": 0.08,
    "dynamic8": 0.02,
    "fp8_e4m3": 2**-3,
    "fp8_e5m2": 2**-2,
    "int4": 0.5,
}
MIN_QUANTIZED_SIZE = 64
LOSS_SCALE = 4.0
MOMENT_KINDS = ("signed", "positive")  # The kinds of state that `state_format` applies to.


def to_fp64(value):
    return torch.as_tensor(value).detach().to("cpu", copy=True).double()


def to_python_value(setting):
    return setting.item() if isinstance(setting, torch.Tensor) else setting


def get_max_abs(values):
    return float(values.abs().max()) if values.numel() else 0.0


def get_ulp_bound(values, dtype):
    """Returns an upper bound on the ulp of each value in `dtype`."""
    info = torch.finfo(dtype)
    return values.abs().clamp_min(info.smallest_normal) * info.eps


@dataclass
class ExpectedState:
    values: dict = field(default_factory=dict)
    code_spacing: float = 0
    """The spacing of the coarsest format in which the optimizer may store `values`."""
    rounding_count: int = 0
    """The maximum number of roundings since the last comparison."""


class CheckedOptimizer:
    """The caller mirrors each edit of the optimizer in `weights`, `states` or `overrides`."""

    def __init__(self, spec, groups, **options):
        self.spec = spec
        initial_settings = {name: values[0] for name, values in spec.choices.items()}
        self._options = {"min_quantized_size": MIN_QUANTIZED_SIZE} | initial_settings | spec.constants | options
        self.optimizer = self.create_optimizer(groups)
        self.weights, self.states, self.overrides, self.released_tensors = {}, {}, {}, []
        for p in self.params:
            self.register_param(p)

    @property
    def params(self):
        return get_params(self.optimizer)

    def create_optimizer(self, groups):
        return set_train_mode(self.spec.optimizer_class(groups, **self._options))

    def get_state_keys(self, p, kinds=None):
        """Returns the keys that the next step of `p` uses, optionally only those of the given state `kinds`."""
        keys = self.spec.get_state_keys(p, self.get_settings(p))
        return [key for key in keys if kinds is None or self.spec.get_state_kind(key) in kinds]

    def register_param(self, p):
        self.weights[p], self.states[p] = to_fp64(p), ExpectedState()

    def get_settings(self, p):
        (group,) = (group for group in self.optimizer.param_groups if any(p is q for q in group["params"]))
        settings = group | self.overrides.get(p, {})
        return {name: to_python_value(value) for name, value in settings.items() if name != "params"}

    def get_state_format(self, p):
        settings = self.get_settings(p)
        return settings["state_format"] if p.numel() >= settings["min_quantized_size"] else "fp32"

    def allow_rounding(self, p, count=1):
        expected = self.states[p]
        expected.code_spacing = max(expected.code_spacing, CODE_SPACINGS[self.get_state_format(p)])
        expected.rounding_count += count

    def allow_new_state(self, p, weight):
        """Mirrors the optimizer, which allocates missing entries and converts the others to the current format."""
        values, keys = self.states[p].values, self.get_state_keys(p)
        if self.spec.optimizer_class in (fo.FusedSGD, fo.FusedLARS) and "momentum_buffer" in keys:
            # SGD and LARS initialize the buffer with the gradient at step 1, so a buffer implies a step count >= 1.
            has_buffer = "momentum_buffer" in values
            values["step"] = values.get("step", to_fp64(1)) if has_buffer else to_fp64(0)
        for key in keys:
            values.setdefault(key, self.spec.create_initial_value(key, weight))
        self.allow_rounding(p)

    def mark_released(self, *tensors):
        """Records tensors that the optimizer no longer owns and must never write again."""
        self.released_tensors += [
            (each.detach(), each.detach().clone()) for each in tensors if isinstance(each, torch.Tensor)
        ]

    def assert_released_memory_is_unchanged(self):
        for tensor, values in self.released_tensors:
            assert torch.equal(tensor, values), "the optimizer wrote to a released tensor"

    def assert_matches_reference(self):
        for p in self.params:
            assert torch.equal(to_fp64(p), self.weights[p]), "a weight changed without a step"
            expected, state = self.states[p], self.optimizer.state.get(p, {})
            actual = {key: to_fp64(value) for key, value in state.items() if not key.startswith("master")}
            assert actual.keys() == expected.values.keys()
            # Under skip_zeros, scales are rounded up to a power of two.
            moment_spacing = expected.code_spacing * (2 if self.get_settings(p).get("skip_zeros") else 1)
            for key, values in expected.values.items():
                is_moment = self.spec.get_state_kind(key) in MOMENT_KINDS
                code_spacing = moment_spacing if is_moment else CODE_SPACINGS["fp32"]
                # The lower bound allows for cancellation in a sum.
                magnitude = max(get_max_abs(values), 1.0 if code_spacing <= 2 * CODE_SPACINGS["fp32"] else 0)
                assert actual[key].shape == values.shape
                assert get_max_abs(actual[key] - values) <= expected.rounding_count * code_spacing * magnitude, key
            expected.values, expected.rounding_count = actual, 0

    def step(self, scaler=None, before_step=lambda: None):
        """Steps with the current gradients, and checks both the updated and the unchanged tensors."""
        optimizer = self.optimizer
        stepped_params = [p for p in self.params if p.grad is not None]
        grads = {p: to_fp64(p.grad) / (LOSS_SCALE if scaler else 1) for p in stepped_params}
        initial_weights = self._get_fp32_weights(stepped_params)
        old_stores = {p: self._get_state_stores(p) for p in stepped_params}
        norm = float(sum(grad.square().sum() for grad in grads.values())) ** 0.5
        is_skipped = not norm < torch.inf
        clip_factor = min(1, optimizer.max_grad_norm / (norm + 1e-6)) if optimizer.max_grad_norm else 1
        estimate = {"d": to_fp64(optimizer.param_groups[0]["d"])} if self.spec.name == "prodigy" else {}

        before_step()
        if scaler:
            scaler.step(optimizer)
        else:
            optimizer.step()

        assert bool(optimizer.step_skipped) == is_skipped
        if stepped_params and not is_skipped and (optimizer.max_grad_norm or optimizer.skip_nonfinite):
            assert float(optimizer.grad_norm) == pytest.approx(norm, rel=1e-5)
        for p, actual in self._get_fp32_weights(stepped_params).items():
            torch.testing.assert_close(to_fp64(p.grad), grads[p], rtol=0, atol=0, equal_nan=True)
            self.allow_new_state(p, initial_weights[p])
            if is_skipped:
                assert torch.equal(actual, initial_weights[p])
                continue
            was_converted = any(self._get_state_stores(p).get(key) is not old for key, old in old_stores[p].items())
            old_z = self.states[p].values.get("z")
            exact = self._step_reference(p, initial_weights[p], clip_factor * grads[p], estimate)
            self._check_update(p, initial_weights[p], actual, exact, was_converted)
            if was_converted and "z" in (values := self.states[p].values):  # Schedule-free updates z too.
                z = to_fp64(optimizer.state[p]["z"])
                self._check_update(p, old_z, z, values["z"], was_converted)
                values["z"] = z
            for key in values.keys() & {"exp_avg_res_row", "exp_avg_res_col"} if was_converted else ():
                expected, values[key] = values[key], to_fp64(optimizer.state[p][key])  # CAME's depend on its moment.
                spacing = max(CODE_SPACINGS[self.get_state_format(p)], self.spec.update_tolerance)
                assert get_max_abs(values[key] - expected) <= 2 * spacing * get_max_abs(expected), key
            self._check_format(p)
            self.weights[p], self.states[p].rounding_count = to_fp64(p), 1 + was_converted
        self.assert_matches_reference()
        self.assert_released_memory_is_unchanged()

    def _get_state_stores(self, p):
        return {key: getattr(value, "store", value) for key, value in self.optimizer.state.get(p, {}).items()}

    def _get_fp32_weights(self, params):
        weights = dict(zip(params, map(to_fp64, self.optimizer.fp32_weights(params)), strict=True))
        for p, fp32_weight in weights.items():
            assert ((fp32_weight - to_fp64(p)).abs() <= get_ulp_bound(fp32_weight, p.dtype)).all(), (
                "a master differs from its weight by more than 1 ulp"
            )
        return weights

    def _step_reference(self, p, initial_weight, grad, global_state):
        """Returns the new weight, and advances the expected state."""
        settings, values, weight = self.get_settings(p), self.states[p].values, initial_weight.clone()
        weight.grad = -grad if settings["maximize"] else grad
        reference = self.spec.reference_class(
            [weight], **{name: settings[name] for name in self.spec.choices | self.spec.constants}
        )
        keys, step = self.get_state_keys(p), values["step"] + 1
        state = reference.state[weight] = {key: values[key] for key in keys} | global_state
        if step == 1 and self.spec.optimizer_class in (fo.FusedSGD, fo.FusedLARS):
            state.pop("momentum_buffer", None)
        reference.step()
        values |= {key: to_fp64(state[key]) for key in keys if key in state} | {"step": step}
        return weight

    def _check_update(self, p, initial_weight, actual, exact, was_converted):
        settings = self.get_settings(p)
        has_master = settings["master_weights"] is None and not settings["stochastic_rounding"]
        rounding = get_ulp_bound(exact, p.dtype) if p.dtype != torch.float32 and not has_master else 0
        excess = ((actual - exact).abs() - rounding - 2 * get_ulp_bound(initial_weight, torch.float32)).clamp_min(0)
        update = (exact - initial_weight).abs()
        if was_converted and self.get_state_format(p) != "fp32":
            # The step read requantized values that the reference lacks.
            assert excess.sum() <= 2 * CODE_SPACINGS[self.get_state_format(p)] * update.sum()
        else:
            assert get_max_abs(excess) <= self.spec.update_tolerance * max(get_max_abs(update), settings["lr"])

    def _check_format(self, p):
        name, settings = self.get_state_format(p), self.get_settings(p)
        self.states[p].code_spacing = CODE_SPACINGS[name]
        for key in self.get_state_keys(p, MOMENT_KINDS):
            moment = self.optimizer.state[p][key]
            assert moment.device == p.device
            if not settings["paged"]:
                plain_dtype = moment.dtype if type(moment) is torch.Tensor else None
                assert plain_dtype == {"fp32": torch.float32, "bf16": torch.bfloat16}.get(name)

    def assert_step_raises(self, corrupt, restore):
        """Asserts that a step after `corrupt()` raises an error that names the location, and writes nothing."""
        before = self.optimizer.fp32_weights()
        corrupt()
        with pytest.raises((TypeError, ValueError), match=r"param_groups\[\d+\]|Invalid \w+"):
            self.optimizer.step()
        restore()
        assert_identical(self.optimizer.fp32_weights(), before)
        self.assert_matches_reference()
        self.assert_released_memory_is_unchanged()
