"""After any edit between two steps, the next step is correct or raises before it writes.

Most edits keep the Python objects and change only their data or metadata, which a stale cache would miss.
"""

import copy
import operator
import random
from collections import defaultdict
from functools import partial

import pytest
import torch
from hypothesis import currently_in_test_context, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import fused_optim as fo
from tests.support.assertions import assert_identical
from tests.support.checked_optimizer import (
    CODE_SPACINGS,
    LOSS_SCALE,
    MIN_QUANTIZED_SIZE,
    MOMENT_KINDS,
    CheckedOptimizer,
    ExpectedState,
    to_fp64,
)
from tests.support.formats import FLOAT_DTYPES
from tests.support.optimizers import NAMES_WITHOUT_SHAPED_STATE
from tests.support.reference_specs import REFERENCE_SPECS
from tests.support.sampling import sample_cases
from tests.support.training import flatten_keys, get_params, save_and_load

# The first shape is repeated, so that two parameters can swap state and gradients.
SHAPES = [(4, 5, 3, 5), (4, 5, 3, 5), (19, 7), (3, 2)]
ADDED_SHAPES = [*SHAPES, (), (0, 3)]
MASTER_OPTIONS = [
    {"master_weights": None, "stochastic_rounding": False},
    {"master_weights": False, "stochastic_rounding": False},
    {"master_weights": False, "stochastic_rounding": True},
]


BOOLEANS = [False, True]
EDITS = []


def register_edit(**choices):
    """Registers a method as a Hypothesis rule whose arguments are chosen at random from `choices`."""

    def register(method):
        def call_with_random_arguments(self):
            method(self, **{name: self.choose(name, values) for name, values in choices.items()})

        call_with_random_arguments.__name__ = method.__name__
        EDITS.append(method.__name__)
        return rule()(call_with_random_arguments)

    return register


def create_random_values(shape):
    """The magnitudes are at least 0.5, because rules that divide amplify rounding errors near 0."""
    return (torch.rand(shape) + 0.5) * (2 * torch.randint(2, shape) - 1)


def allocate_gradient(p):
    p.grad_dtype = None  # Otherwise torch requires the parameter's original dtype.
    p.grad = torch.zeros_like(p)


def copy_with_reversed_strides(tensor):
    order = tuple(reversed(range(tensor.dim())))
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def copy_with_stride_two(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def copy_with_storage_offset(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def copy_to_contiguous(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


COPY_FUNCTIONS = [
    torch.clone,
    copy_with_reversed_strides,
    copy_to_contiguous,
    copy_with_stride_two,
    copy_with_storage_offset,
]


class Program(RuleBasedStateMachine):
    def __init__(self, optimizer_names, devices, formats, dtypes):
        super().__init__()
        self.optimizer_names, self.devices, self.formats, self.dtypes = optimizer_names, devices, formats, dtypes

    @initialize(seed=st.integers(0, 2**32))
    def create_optimizer_and_step(self, seed):
        torch.manual_seed(seed)
        self.random = random.Random(seed)
        self.spec = REFERENCE_SPECS[self.choose("optimizer", self.optimizer_names)]
        if "int4" in self.formats and self.choose("disables block_wise", [False, True]):  # int4 requires block_wise.
            self.formats = [name for name in self.formats if name != "int4"]
        params = [self.create_param(shape) for shape in SHAPES]
        groups = [{"params": params[:3]}, {"params": params[3:], "lr": 0.25}]
        self.checked = CheckedOptimizer(self.spec, groups, state_format=self.choose("format", self.formats))
        self.step()

    @invariant()
    def check_against_reference(self):
        self.checked.assert_matches_reference()
        for _ in range(self.choose("steps", [1, 0, 1, 2])):
            self.step()

    @property
    def optimizer(self):
        return self.checked.optimizer

    def choose(self, label, values):
        """Chooses uniformly. Hypothesis's bias toward the first values would waste the few examples."""
        value = self.random.choice(list(values))
        (note if currently_in_test_context() else print)(f"  {label}: {value}")
        return value

    def choose_param(self):
        params = self.checked.params
        return params[self.choose("parameter", range(len(params)))]

    def choose_group(self):
        return self.optimizer.param_groups[self.choose("group", range(len(self.optimizer.param_groups)))]

    def choose_state_entry(self, masters=True):
        """Returns a parameter that has just been updated, and a key of its state."""
        p = self.choose_stepped_param()
        return p, self.choose("key", [key for key in self.optimizer.state[p] if masters or "master" not in key])

    def choose_stepped_param(self):
        p = self.choose_param()
        self.ensure_gradient(p)
        self.step()
        return p

    def ensure_gradient(self, p):
        if p.grad is None:
            allocate_gradient(p)

    def find_same_shape_param(self, p):
        """Returns another parameter with the shape of `p`, or None."""
        return next((q for q in self.checked.params if q is not p and q.shape == p.shape), None)

    def create_param(self, shape):
        p = torch.nn.Parameter(create_random_values(shape).to(self.devices[0], self.choose("dtype", self.dtypes)))
        allocate_gradient(p)
        return p

    def fill_gradients(self):
        for p in self.checked.params:
            if p.grad is not None:
                p.grad.copy_(create_random_values(p.shape))

    def step(self):
        self.fill_gradients()
        self.checked.step()

    def release_gradient(self, p):
        others = [q.grad.data_ptr() for q in self.checked.params if q is not p and q.grad is not None]
        if p.grad is not None and p.grad.data_ptr() not in others:
            self.checked.mark_released(p.grad)

    def swap_data(self, p, values):
        """Replaces the data but keeps the parameter and gradient objects, as `Module.to` does."""
        self.checked.mark_released(p.data)
        p.data, self.checked.weights[p] = values, to_fp64(values)
        if p.grad is not None and (p.grad.device, p.grad.shape) != (p.device, p.shape):
            self.release_gradient(p)
            p.grad.data = torch.zeros_like(p)

    # Weights

    @register_edit(make_copy=COPY_FUNCTIONS, uses_set=BOOLEANS)
    def move_weight_in_memory(self, make_copy, uses_set):
        p = self.choose_param()
        if uses_set:
            self.checked.mark_released(p.data)
            with torch.no_grad():
                p.set_(make_copy(p.data))
        else:
            self.swap_data(p, make_copy(p.data))

    @register_edit()
    def convert_weight(self):
        p = self.choose_param()
        self.swap_data(p, p.data.to(self.choose("device", self.devices), self.choose("dtype", self.dtypes), copy=True))

    @register_edit(with_master=BOOLEANS)
    def write_weight(self, with_master):
        p = self.choose_stepped_param()
        values = create_random_values(p.shape)
        if with_master:
            self.optimizer.load_fp32_weights([values], [p])
            assert ((p.detach().cpu() - values).abs() <= torch.finfo(p.dtype).eps * values.abs()).all()
        else:
            p.data.copy_(values)
        self.checked.weights[p] = to_fp64(p)

    @register_edit(grows=BOOLEANS)
    def resize_with_moments(self, grows):
        p = self.choose_param()
        if not p.dim() or len(p) < 2:
            return
        rows = [*range(len(p)), 0] if grows else list(range(1, len(p)))
        self.swap_data(p, p.data[rows])
        state, expected = self.optimizer.state.get(p, {}), self.checked.states[p].values
        unchanged_kinds = ("tensor", "column") if p.dim() == 2 else ("tensor",)
        for key in [key for key in state if self.spec.get_state_kind(key) not in unchanged_kinds]:
            self.checked.mark_released(state[key])
            if key in expected:
                state[key], expected[key] = state[key][rows], expected[key][rows]
            else:  # A stale master would have a matching shape again after the inverse resize.
                del state[key]

    # Gradients

    @register_edit()
    def toggle_gradient(self):
        p = self.choose_param()
        self.release_gradient(p)
        p.grad = torch.zeros_like(p) if p.grad is None else None

    @register_edit(steps_between=BOOLEANS)
    def reallocate_gradients(self, steps_between):
        self.checked.mark_released(*(p.grad for p in self.checked.params))
        self.optimizer.zero_grad()
        if steps_between:
            self.step()
        for p in self.checked.params:
            allocate_gradient(p)

    @register_edit(make_copy=COPY_FUNCTIONS, keeps_object=BOOLEANS)
    def change_gradient(self, make_copy, keeps_object):
        p = self.choose_param()
        self.release_gradient(p)
        if p.grad is None or not keeps_object:
            allocate_gradient(p)
        p.grad.data = make_copy(torch.zeros_like(p, dtype=self.choose("dtype", self.dtypes)))

    @register_edit(shares=BOOLEANS)
    def share_or_swap_gradients(self, shares):
        p = self.choose_stepped_param()
        q = self.find_same_shape_param(p)
        if q is not None and q.grad is not None and q.device == p.device:
            p.grad.data, q.grad.data = q.grad.data, (q if shares else p).grad.data

    @register_edit(nonfinite_value=[None, torch.inf, torch.nan], with_scaler=BOOLEANS)
    def step_with_overflow_check(self, nonfinite_value, with_scaler):
        p, scaler = self.choose_stepped_param(), None
        self.fill_gradients()
        if nonfinite_value:
            p.grad[(slice(-1, None),) * p.dim()] = nonfinite_value
        if with_scaler:
            scaler = fo.GradScaler(self.devices[0], init_scale=LOSS_SCALE)
            scaler.scale(torch.ones((), device=self.devices[0]))
        elif not self.optimizer.max_grad_norm:
            self.optimizer.skip_nonfinite = True
        self.checked.step(scaler)
        self.fill_gradients()

    @register_edit(max_grad_norm=[None, 16.0, 1e3])
    def set_clipping(self, max_grad_norm):
        self.optimizer.max_grad_norm, self.optimizer.skip_nonfinite = max_grad_norm, False

    # State

    @register_edit(write=[torch.Tensor.zero_, lambda t: t.mul_(2), lambda t: t[1:2].zero_()])
    def write_state(self, write):
        p, key = self.choose_state_entry(masters=False)
        for state in (self.optimizer.state[p], self.checked.states[p].values):
            write(state[key]) if state[key].dim() else state[key].add_(1)
        self.checked.allow_rounding(p)

    @register_edit(make_copy=COPY_FUNCTIONS, keeps_object=BOOLEANS)
    def replace_entry(self, make_copy, keeps_object):
        p, key = self.choose_state_entry()
        state, expected = self.optimizer.state[p], self.checked.states[p].values
        self.checked.mark_released(state[key])
        new = make_copy(state[key].to(self.choose("device", self.devices)))
        if key in expected:
            new, expected[key] = new.mul_(2), 2 * expected[key]
        if keeps_object:
            state[key].data = new
        else:
            state[key] = new

    @register_edit(count=[1, 7])
    def assign_integer_step(self, count):
        p = self.choose_stepped_param()
        self.checked.mark_released(self.optimizer.state[p]["step"])
        self.optimizer.state[p]["step"], self.checked.states[p].values["step"] = count, to_fp64(count)
        self.step()

    @register_edit()
    def delete_entry(self):
        p, key = self.choose_state_entry()
        self.checked.mark_released(self.optimizer.state[p].pop(key))
        self.checked.states[p].values.pop(key, None)
        self.step()

    @register_edit(method_name=["clear", "delete", "assign", "clear all", "assign all"])
    def drop_state(self, method_name):
        p, state = self.choose_stepped_param(), self.optimizer.state
        for each in self.checked.params if "all" in method_name else [p]:
            self.checked.mark_released(*state.get(each, {}).values())
            self.checked.states[each] = ExpectedState()
        {
            "clear": state[p].clear,
            "delete": partial(state.pop, p),
            "assign": partial(state.update, {p: {}}),
            "clear all": state.clear,
            "assign all": partial(setattr, self.optimizer, "state", defaultdict(dict)),
        }[method_name]()

    @register_edit(is_deep=BOOLEANS, replaces_outer_dict=BOOLEANS)
    def replace_dicts_with_copies(self, is_deep, replaces_outer_dict):
        p = self.choose_stepped_param()
        old = self.optimizer.state[p]
        if replaces_outer_dict:
            self.optimizer.state = defaultdict(dict, reversed(self.optimizer.state.items()))
        if is_deep:
            self.checked.mark_released(*old.values())
        self.optimizer.state[p] = copy.deepcopy(old) if is_deep else dict(old)

    @register_edit()
    def swap_state(self):
        p = self.choose_stepped_param()
        if (q := self.find_same_shape_param(p)) is not None:
            for states in (self.optimizer.state, self.checked.states):
                states[p], states[q] = states[q], states[p]

    # Settings

    def choose_setting(self):
        choices = self.spec.choices | {"maximize": [True, False]}
        name = self.choose("setting", choices)
        return {name: self.choose(name, choices[name])}

    def choose_storage_option(self):
        formats = [{"state_format": name} for name in self.formats]
        sizes = [{"min_quantized_size": size} for size in (MIN_QUANTIZED_SIZE, 200)]
        boolean_options = ["paged"] if "cuda" in self.devices else [] if "int4" in self.formats else ["block_wise"]
        others = [{name: value} for name in boolean_options for value in (True, False)]
        return self.choose("storage", formats + MASTER_OPTIONS + sizes + others)

    @register_edit()
    def change_setting(self):
        self.choose_group().update(self.choose_setting())

    @register_edit()
    def change_storage(self):
        self.choose_group().update(self.choose_storage_option())

    @register_edit()
    def change_setting_in_place(self):
        group, name = self.choose_group(), self.choose("setting", ["lr", "weight_decay"])
        group[name] = torch.tensor(0.125)
        self.step()
        group[name].data.fill_(0.0625)

    @register_edit()
    def change_betas_in_place(self):
        if "betas" in self.spec.choices:
            group = self.choose_group()
            group["betas"] = list(self.spec.choices["betas"][0])
            self.step()
            group["betas"][0] = 0.5

    @register_edit(target=["setting", "storage", "nothing"])
    def override_settings(self, target):
        p, overrides = self.choose_param(), self.checked.overrides
        changes = {"setting": self.choose_setting, "storage": self.choose_storage_option, "nothing": dict}[target]()
        self.optimizer.override(p, **changes)
        overrides[p] = overrides.get(p, {}) | changes if changes else {}

    # Parameter groups

    def remove_from_groups(self, p):
        for group in self.optimizer.param_groups:
            group["params"][:] = [q for q in group["params"] if q is not p]

    def release_param(self, p):
        self.optimizer.override(p)
        self.checked.mark_released(p.data, *self.optimizer.state.get(p, {}).values())

    @register_edit(shape=ADDED_SHAPES, in_new_group=BOOLEANS)
    def add_param(self, shape, in_new_group):
        p = self.create_param(shape or (1, 1) if self.spec.name == "muon" else shape)  # Muon rejects a 0-dim parameter.
        if in_new_group:
            self.optimizer.add_param_group({"params": [p], **self.choose_setting()})
        else:
            self.choose_group()["params"].append(p)
        self.checked.register_param(p)

    @register_edit(with_its_group=BOOLEANS)
    def remove_param(self, with_its_group):
        p, groups = self.choose_param(), self.optimizer.param_groups
        index = next(i for i, group in enumerate(groups) if any(p is q for q in group["params"]))
        removed = list(groups[index]["params"]) if with_its_group else [p]
        if len(removed) < len(self.checked.params):
            for each in removed:
                self.release_param(each)
            groups.pop(index) if with_its_group else self.remove_from_groups(p)

    @register_edit(takes_state=BOOLEANS)
    def replace_param(self, takes_state):
        params = self.choose_group()["params"]
        if not params:
            return
        old, params[0] = params[0], self.create_param(params[0].shape)
        self.checked.register_param(params[0])
        if takes_state and old in self.optimizer.state:
            for states in (self.optimizer.state, self.checked.states):
                states[params[0]] = states.pop(old)
        self.release_param(old)

    @register_edit()
    def move_param(self):
        p = self.choose_param()
        self.remove_from_groups(p)
        self.choose_group()["params"].insert(0, p)

    @register_edit(reverses_groups=BOOLEANS, in_place=BOOLEANS)
    def reverse_list(self, reverses_groups, in_place):
        container, key = (vars(self.optimizer), "param_groups") if reverses_groups else (self.choose_group(), "params")
        if in_place:
            container[key].reverse()
        else:
            container[key] = container[key][::-1]

    @register_edit()
    def replace_group(self):
        self.optimizer.param_groups[0] = self.optimizer.param_groups[0] | self.choose_setting()

    # Checkpoints

    def save_checkpoint(self):
        # torch cannot save the state of removed parameters.
        for p in self.optimizer.state.keys() - set(self.checked.params):
            del self.optimizer.state[p]
        for p in self.checked.params:
            if self.checked.states[p].values:  # Saving may allocate missing moments, so a step allocates them first.
                self.ensure_gradient(p)
        self.step()
        return self.optimizer.state_dict()

    def load_into_new_optimizer(self, saved):
        """Returns a new optimizer for the same parameters. All but the storage options come from `saved`."""
        names = ("state_format", "min_quantized_size", "block_wise", "master_weights", "stochastic_rounding", "paged")
        groups = [
            {"params": list(group["params"])} | {name: group[name] for name in names}
            for group in self.optimizer.param_groups
        ]
        optimizer = self.checked.create_optimizer(groups)
        optimizer.load_state_dict(saved)
        return optimizer

    def release_state(self, optimizer):
        self.checked.mark_released(*(value for state in optimizer.state.values() for value in state.values()))

    @register_edit(from_file=BOOLEANS)
    def resume_in_new_optimizer(self, from_file):
        saved = save_and_load(self.save_checkpoint()) if from_file else self.save_checkpoint()
        old, before = self.optimizer, [self.checked.get_settings(p) for p in self.checked.params]
        self.checked.optimizer = self.load_into_new_optimizer(saved)
        for p, expected in zip(self.checked.params, before, strict=True):
            assert self.checked.get_settings(p).items() >= expected.items()
        assert_identical(self.optimizer.fp32_weights(), old.fp32_weights())
        self.release_state(old)
        self.checked.mark_released(*flatten_keys(saved["state"]).values())

    @register_edit()
    def load_in_another_optimizer(self):
        saved, others = self.save_checkpoint(), []
        expected = copy.deepcopy(saved["state"])
        # The state is copy-on-write, so nothing may access it between the load and the step.
        self.checked.step(before_step=lambda: others.append(self.load_into_new_optimizer(saved)))
        assert_identical(others[0].state_dict()["state"], expected)

    @register_edit()
    def load_own_live_state(self):
        self.optimizer.load_state_dict(self.save_checkpoint())

    @register_edit(converts=BOOLEANS)
    def roll_back(self, converts):
        saved = save_and_load(self.save_checkpoint())
        states = {p: copy.deepcopy(self.checked.states[p]) for p in self.checked.params}
        self.step()
        if converts:
            self.choose_group().update(self.choose_storage_option())
        self.release_state(self.optimizer)
        self.optimizer.load_state_dict(saved)
        self.checked.mark_released(*flatten_keys(saved["state"]).values())
        self.checked.states |= states
        for p in states if converts else ():
            self.checked.allow_rounding(p)

    @register_edit()
    def continue_with_a_deep_copy(self):
        self.save_checkpoint()
        old, checked = self.optimizer, self.checked
        checked.optimizer = copy.deepcopy(old)
        for p, q in zip(get_params(old), checked.params, strict=True):
            for model in (checked.weights, checked.states, checked.overrides):
                model |= {q: model.pop(p)} if p in model else {}
            checked.mark_released(p.data)
            allocate_gradient(q)
        self.release_state(old)

    # Invalid edits, each of which is reverted after the step has raised

    def choose_plain_tensor(self):
        """Returns a weight, a gradient or a state tensor that the next step uses."""
        p = self.choose_stepped_param()
        state, used_keys = self.optimizer.state[p], self.checked.get_state_keys(p)
        tensors = {"weight": p, "gradient": p.grad} | {
            key: value
            for key, value in state.items()
            if type(value) is torch.Tensor and (key in used_keys or "master" in key)
        }
        return tensors[self.choose("tensor", tensors)]

    @register_edit(remaining_fraction=[0, 0.25], steps_between=BOOLEANS)
    def free_and_refill_storage(self, remaining_fraction, steps_between):
        tensor = self.choose_plain_tensor()
        if not tensor.numel() or (tensor.is_cpu and tensor.is_pinned()):
            return
        storage, values = tensor.untyped_storage(), tensor.detach().clone()
        size = storage.nbytes()

        def free():
            storage.resize_(int(remaining_fraction * size))
            # The allocator is likely to reuse the freed memory for this tensor.
            self.checked.mark_released(torch.ones(size, dtype=torch.uint8, device=tensor.device))

        def refill():
            storage.resize_(size)
            tensor.data.copy_(values)

        if steps_between:
            self.checked.assert_step_raises(free, refill)
        else:
            free()
            refill()

    def assert_data_is_rejected(self, tensor, invalid_data):
        assign = partial(setattr, tensor, "data")
        self.checked.assert_step_raises(partial(assign, invalid_data), partial(assign, tensor.data))

    @register_edit()
    def assign_wrong_shape(self):
        p = self.choose_stepped_param()
        moments = self.checked.get_state_keys(p, [*MOMENT_KINDS, "weight"])
        tensors = {"weight": p, "gradient": p.grad} | {key: self.optimizer.state[p][key] for key in sorted(moments)}
        tensor = tensors[self.choose("tensor", tensors)]
        if p.dim() > 1 and p.numel():  # These views begin at the same address.
            self.assert_data_is_rejected(
                tensor, self.choose("view", [lambda t: t[:-1], lambda t: t[None]])(tensor.data)
            )

    @register_edit(casts_gradient=BOOLEANS)
    def use_fp64(self, casts_gradient):
        p = self.choose_stepped_param()
        tensor = p.grad if casts_gradient else p
        self.assert_data_is_rejected(tensor, tensor.data.double())

    @register_edit()
    def tie_two_weights(self):
        p = self.choose_stepped_param()
        if (q := self.find_same_shape_param(p)) is not None and q.grad is not None and p.numel():
            self.assert_data_is_rejected(q, p.data)

    @register_edit()
    def list_a_param_twice(self):
        p, params = self.choose_stepped_param(), self.choose_group()["params"]
        if p.numel():
            self.checked.assert_step_raises(partial(params.append, p), params.pop)

    @register_edit(target=["entry", "dict", "two keys"])
    def alias_state(self, target):
        p, key = self.choose_state_entry()
        q, state, used_keys = self.find_same_shape_param(p), self.optimizer.state, self.checked.get_state_keys(p)

        def get_layout_key(param):
            return param.dtype, param.device, param.stride(), param.grad is None, self.checked.get_settings(param)

        if not p.numel() or (key not in used_keys and "master" not in key):
            return
        if target == "two keys":  # Only plain moments can share memory. Others are converted, and so copied.
            if not {"exp_avg", "exp_avg_sq"}.issubset(used_keys) or type(state[p]["exp_avg"]) is not torch.Tensor:
                return
            container, key, alias = state[p], "exp_avg", state[p]["exp_avg_sq"]
        elif q is None or get_layout_key(p) != get_layout_key(q):
            return
        else:
            container, key, alias = (state, q, state[p]) if target == "dict" else (state[q], key, state[p][key])
        assign = partial(operator.setitem, container, key)
        self.checked.assert_step_raises(partial(assign, alias), partial(assign, container[key]))

    @register_edit()
    def use_an_invalid_setting(self):
        self.step()
        group = self.choose_group()
        if any("weight_decay" not in self.checked.overrides.get(p, {}) for p in group["params"]):
            assign = partial(operator.setitem, group, "weight_decay")
            self.checked.assert_step_raises(partial(assign, torch.nan), partial(assign, group["weight_decay"]))


def create_cpu_program(optimizer_names=NAMES_WITHOUT_SHAPED_STATE):
    return Program(optimizer_names, ["cpu"], list(CODE_SPACINGS), FLOAT_DTYPES)


def create_multi_device_program():
    # The CUDA emulator compiles a kernel for each combination, so the lists are short.
    return Program(["adamw"], ["cuda", "cpu"], ["int8", "fp32"], [torch.float32, torch.bfloat16])


def repeat_edit(program, name, seed, repeat_count):
    program.create_optimizer_and_step(seed)
    for _ in range(repeat_count):
        getattr(program, name)()
        program.checked.assert_matches_reference()
        program.step()


def test_random_programs_on_the_cpu():
    run_state_machine_as_test(create_cpu_program, settings=settings(max_examples=30, stateful_step_count=30))


def test_random_programs_across_devices(cuda_device):
    run_state_machine_as_test(create_multi_device_program, settings=settings(max_examples=4, stateful_step_count=25))


@pytest.mark.parametrize("name", sample_cases(EDITS, 2))
def test_each_edit_with_each_optimizer(name):
    """The few random programs may not reach every combination."""
    for index, optimizer_name in enumerate(NAMES_WITHOUT_SHAPED_STATE):
        seed = len(NAMES_WITHOUT_SHAPED_STATE) * EDITS.index(name) + index
        repeat_edit(create_cpu_program([optimizer_name]), name, seed, repeat_count=3)


@pytest.mark.parametrize("name", EDITS)
def test_each_edit_across_devices(cuda_device, name):
    repeat_edit(create_multi_device_program(), name, EDITS.index(name), repeat_count=2)
