"""torch.distributed.checkpoint restores all saved state, whatever state the loading optimizer has. One process."""

import copy
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import fused_optim as fo
from fused_optim.compat import apex, deepspeed, msamp
from fused_optim.compat.bitsandbytes import optim as bnb
from tests.support.assertions import assert_identical
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import get_params, get_saved_state, save_and_load, set_grads, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
parametrize_flatten = pytest.mark.parametrize("flatten", [False, True], ids=["plain", "flattened"])
INT8 = partial(fo.FusedAdamW, state_format="int8")


def make_model(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(65, 65, bias=False)).to(dtype)


def get_state_template(model, optimizer, flatten=False):
    return get_optimizer_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flatten))


def save_dcp(model, optimizer, directory, flatten=False):
    dcp.save({"optimizer": get_state_template(model, optimizer, flatten)}, checkpoint_id=directory)


def load_dcp(model, optimizer, directory, flatten=False, is_partial=False):
    state = {"optimizer": get_state_template(model, optimizer, flatten)}
    dcp.load(state, checkpoint_id=directory, planner=dcp.DefaultLoadPlanner(allow_partial_load=is_partial))
    set_optimizer_state_dict(model, optimizer, state["optimizer"])


def train_model(model, optimizer, steps):
    """The gradients do not depend on the optimizer's order of parameters."""
    for step in steps:
        set_grads([p for p in model.parameters() if p.requires_grad], step)
        optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    return optimizer


def assert_training_continues_identically(model, optimizer, other_model, other):
    if get_params(other)[0] is not next(other_model.parameters()):
        optimizer.param_groups[0]["params"].reverse()  # The rounding noise depends on a parameter's position.
    train_model(model, optimizer, range(10, 12))
    train_model(other_model, other, range(10, 12))
    assert_identical(other.fp32_weights(other_model.parameters()), optimizer.fp32_weights(model.parameters()))
    for p, q in zip(other_model.parameters(), model.parameters(), strict=True):
        assert_identical(other.moments(p), optimizer.moments(q))


def get_reversed_params(model):
    return list(model.parameters())[::-1]


FACTORIES = {
    **{name: partial(factory, state_format="int8") for name, factory in OPTIMIZERS.items()},
    **{name: partial(fo.FusedAdamW, state_format=name, amsgrad=True) for name in fo.STATE_FORMATS},
    "per tensor": partial(INT8, block_wise=False, percentile_clipping=5),
    "stateless": partial(fo.FusedSGD, lr=0.1, master_weights=False),
    "bitsandbytes": bnb.AdamW8bit,
    "bitsandbytes lamb": bnb.LAMB8bit,
    "apex": apex.optimizers.FusedAdam,
    "apex novograd": apex.optimizers.FusedNovoGrad,
    "deepspeed": deepspeed.FusedAdam,
    "msamp": msamp.LBAdamW,
}


@parametrize_flatten
@pytest.mark.parametrize("factory_name", FACTORIES)
def test_every_optimizer_resumes_with_its_parameters_in_another_order(factory_name, flatten, tmp_path):
    model = make_model(torch.bfloat16)
    optimizer = FACTORIES[factory_name](model.parameters())
    optimizer.override(model[0].weight, lr=0.03)
    train_model(model, optimizer, range(2))
    model[0].weight.grad = torch.ones_like(model[0].weight)
    optimizer.step()  # The other parameters' step counts are now lower.
    save_dcp(model, optimizer, tmp_path, flatten)
    other = FACTORIES[factory_name](get_reversed_params(other_model := copy.deepcopy(model)))
    load_dcp(other_model, other, tmp_path, flatten)
    assert_training_continues_identically(model, optimizer, other_model, other)


@pytest.mark.parametrize("factory_name", ["adam", "bitsandbytes", "apex novograd", "deepspeed", "msamp"])
def test_optimizer_passed_as_stateful_resumes_before_its_first_step(factory_name, tmp_path):
    model = make_model(torch.bfloat16)
    optimizer = train_model(model, FACTORIES[factory_name](model.parameters()), range(2))
    dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path)
    other = FACTORIES[factory_name]((other_model := copy.deepcopy(model)).parameters())
    dcp.load({"optimizer": other}, checkpoint_id=tmp_path)
    assert_training_continues_identically(model, optimizer, other_model, other)


def test_checkpoints_keyed_by_name_and_by_index_are_distinguished(tmp_path):
    model = make_model()
    optimizer = train_model(model, INT8(model.parameters()), [0])
    save_dcp(model, optimizer, tmp_path / "names")
    dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path / "positions")
    other = INT8((other_model := copy.deepcopy(model)).parameters())
    with pytest.raises(dcp.CheckpointException, match="load_distributed_checkpoint"):
        dcp.load({"optimizer": other}, checkpoint_id=tmp_path / "names")
    with pytest.raises(dcp.CheckpointException, match="load_distributed_checkpoint"):
        load_dcp(other_model, other, tmp_path / "positions")
    fo.load_distributed_checkpoint(other_model, other, tmp_path / "positions")
    assert_training_continues_identically(model, optimizer, other_model, other)


@parametrize_flatten
@pytest.mark.parametrize("key", ["optimizer", ""])
def test_an_override_that_changes_the_state_follows_its_parameter(key, flatten, tmp_path):
    def nest_under_key(state):
        return {key: state} if key else state

    model = make_model()
    optimizer = INT8(model.named_parameters())
    optimizer.override(model[0].weight, state_format="fp32")
    optimizer.override(model[1].weight, amsgrad=True, betas=(0.5, 0.6))
    dcp.save(
        nest_under_key(get_state_template(model, train_model(model, optimizer, range(3)), flatten)),
        checkpoint_id=tmp_path,
    )
    other = INT8(named := list((other_model := copy.deepcopy(model)).named_parameters())[::-1])
    dcp.load(nest_under_key(state := get_state_template(other_model, other, flatten)), checkpoint_id=tmp_path)
    set_optimizer_state_dict(other_model, other, state)
    assert other.param_groups[0]["param_names"] == [name for name, _ in named]
    assert_training_continues_identically(model, optimizer, other_model, other)


def test_a_flattened_checkpoint_is_divided_among_other_optimizers(tmp_path):
    model = make_model()
    optimizer = INT8(model.parameters())
    optimizer.override(model[1].weight, lr=0.1)
    save_dcp(model, train_model(model, optimizer, range(2)), tmp_path, flatten=True)
    other_model = copy.deepcopy(model)
    stages = [torch.optim.AdamW([other_model[0].bias]), INT8([other_model[1].weight]), INT8([other_model[0].weight])]
    load_dcp(other_model, stages, tmp_path, flatten=True, is_partial=True)
    train_model(model, optimizer, [5])
    for stage in stages[1:]:
        train_model(other_model, stage, [5])
    assert_identical([layer.weight for layer in other_model], [layer.weight for layer in model])
    assert_identical(stages[0].state[other_model[0].bias]["step"], torch.tensor(2.0))


CONVERSIONS = {
    "torch to int8": (torch.optim.AdamW, INT8),
    "torch to fp32": (partial(torch.optim.AdamW, amsgrad=True), fo.FusedAdamW),
    "int8 to fp32": (INT8, fo.FusedAdamW),
    "int8 to fp8": (INT8, partial(fo.FusedAdamW, state_format="fp8_e4m3")),
    "blocks to one scale": (INT8, partial(INT8, block_wise=False)),
    "mean square to variance": (OPTIMIZERS["rmsprop"], FACTORIES["rmsprop"]),
    "32 bits to 8 under one key": (bnb.AdamW32bit, bnb.AdamW8bit),
    "8 bits to 32 under one key": (bnb.AdamW8bit, bnb.AdamW32bit),
    "adapter to FusedAdamW": (bnb.AdamW8bit, INT8),
}


def load_in_memory(model, optimizer, saved, **options):
    set_optimizer_state_dict(model, optimizer, copy.deepcopy(saved), options=StateDictOptions(**options))


@parametrize_flatten
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_every_load_path_converts_the_state_format(conversion, flatten, tmp_path):
    source, target = CONVERSIONS[conversion]
    model = make_model()
    optimizer = train_model(model, source(model.parameters()), range(3))
    save_dcp(model, optimizer, tmp_path, flatten)
    expected = target(model.parameters())
    expected.load_state_dict(save_and_load(optimizer.state_dict()))
    for load_function in (
        partial(load_dcp, directory=tmp_path, flatten=flatten, is_partial=True),
        partial(load_dcp, directory=tmp_path, flatten=flatten),
        partial(load_in_memory, saved=get_state_template(model, optimizer, flatten)),
        partial(load_in_memory, saved=get_state_template(model, optimizer, flatten), full_state_dict=True),
        lambda *arguments: fo.load_distributed_checkpoint(*arguments, tmp_path),
        lambda *arguments: dcp.load({"optimizer": get_state_template(*arguments, flatten)}, checkpoint_id=tmp_path),
    ):
        other = train(
            target((other_model := make_model()).parameters()), [7]
        )  # The load must replace all of this state.
        load_function(other_model, other)
        other.param_groups[0].update(expected.param_groups[0], params=get_params(other))  # dcp.load alone sets none.
        assert_identical(list(other.state_dict()["state"].values()), list(expected.state_dict()["state"].values()))


@parametrize_flatten
def test_a_failed_load_of_another_format_does_not_modify_the_live_state(flatten, tmp_path):
    model = make_model()
    save_dcp(model, train(torch.optim.AdamW(model.parameters()), 3), tmp_path, flatten)
    optimizer = train(INT8([model[0].weight]), 1)
    before = copy.deepcopy(optimizer.state_dict())["state"]
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        template = {"optimizer": get_state_template(model, optimizer, flatten), "other": torch.ones(1)}
        dcp.load(template, checkpoint_id=tmp_path)
    assert_identical(optimizer.state_dict()["state"], before)


@parametrize_flatten
@pytest.mark.parametrize("is_streamed", [False, True])
def test_keys_with_dots_and_nested_entries_keep_their_structure(flatten, is_streamed, tmp_path):
    model = make_model()
    optimizer, other = train(INT8(model.parameters()), 1), INT8(model.parameters())
    entries = {"stats.mean": torch.ones(1), "stats": {"max": torch.ones(2), "a.b": [torch.ones(3)]}, "n": {"x": 1}}
    optimizer.state[model[0].weight].update(entries)
    optimizer.param_groups[0].update({"log.name": "all", "log": {"period": 5}})
    save_dcp(model, optimizer, tmp_path, flatten)
    if is_streamed:
        fo.load_distributed_checkpoint(model, other, tmp_path)
    else:
        load_dcp(model, other, tmp_path, flatten)
    assert_identical(other.state_dict(), optimizer.state_dict())


def test_the_same_format_is_read_into_the_live_tensors(tmp_path):
    model = make_model(torch.bfloat16)
    save_dcp(model, optimizer := train(INT8(model.parameters()), 1), tmp_path)

    def get_data_pointers():
        return [get_saved_state(optimizer)[key].data_ptr() for key in ("step", "exp_avg.int8", "master_remainder")]

    before = get_data_pointers()
    load_dcp(model, optimizer, tmp_path)
    assert get_data_pointers() == before


def test_converting_holds_one_parameters_saved_state_at_a_time(tmp_path):
    class MemoryTrackingReader(dcp.FileSystemReader):
        def read_data(self, plan, planner):
            tensors = [value for value in planner.state_dict.values() if isinstance(value, torch.Tensor)]
            storages.extend((weakref.ref(tensor.untyped_storage()), tensor.nbytes) for tensor in tensors)
            live_bytes.append(sum(size for storage, size in storages if storage() is not None))
            return super().read_data(plan, planner)

    storages, live_bytes = [], []
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(6)))
    save_dcp(model, train(torch.optim.AdamW(model.parameters()), 1), tmp_path)
    fo.load_distributed_checkpoint(model, INT8(model.parameters()), MemoryTrackingReader(tmp_path))
    assert max(live_bytes) == 2 * model[0].weight.nbytes + 4


def test_wrong_key_error_names_the_saved_key(tmp_path):
    model = make_model()
    dcp.save(
        {"app": {"optim": get_state_template(model, optimizer := INT8(model.parameters()))}}, checkpoint_id=tmp_path
    )
    with pytest.raises(ValueError, match=r"key='app\.optim'"):
        fo.load_distributed_checkpoint(model, optimizer, tmp_path)


@parametrize_flatten
def test_zeroed_moments_and_an_edited_step_load(flatten, tmp_path):
    model = make_model()
    optimizer = train_model(model, INT8(model.parameters()), range(2))
    for key in ("exp_avg", "exp_avg_sq"):
        optimizer.state[model[0].weight][key].zero_()
    optimizer.state[model[0].weight]["step"].fill_(3000)
    save_dcp(model, optimizer, tmp_path, flatten)
    other = INT8((other_model := copy.deepcopy(model)).parameters())
    load_dcp(other_model, other, tmp_path, flatten, is_partial=True)
    assert other.state[other_model[0].weight]["step"] == 3000
    assert_training_continues_identically(model, optimizer, other_model, other)


def step_the_linear_layer(model, optimizer):
    set_grads(model[0].parameters(), 0)
    optimizer.step()


BEFORE_LOADING = {
    "load_fp32_weights": lambda model, optimizer: optimizer.load_fp32_weights(optimizer.fp32_weights()),
    "a state lookup": lambda model, optimizer: optimizer.state[model[0].weight],
    "a backward pass": lambda model, optimizer: set_grads(model.parameters(), 0),
    "a step of some parameters": step_the_linear_layer,
}


@parametrize_flatten
@pytest.mark.parametrize("action", BEFORE_LOADING)
def test_state_that_the_optimizer_does_not_have_yet_is_loaded(action, flatten, tmp_path):
    model = nn.Sequential(nn.Linear(64, 64).bfloat16(), nn.LayerNorm(64))
    save_dcp(model, optimizer := train_model(model, INT8(model.parameters()), range(3)), tmp_path, flatten)
    other = INT8((other_model := copy.deepcopy(model)).parameters())
    BEFORE_LOADING[action](other_model, other)
    other_model.load_state_dict(model.state_dict())
    load_dcp(other_model, other, tmp_path, flatten)
    assert_training_continues_identically(model, optimizer, other_model, other)


@parametrize_flatten
def test_parameters_that_are_unused_frozen_or_tied_resume(flatten, tmp_path):
    def make_optimizer_and_scheduler(model):
        optimizer = INT8([{"params": model[0].parameters()}, {"params": [model[1].weight, model[2].bias], "lr": 0.1}])
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)

    model = make_model().append(nn.Linear(64, 64))
    model[2].weight = model[0].weight
    optimizer, _ = make_optimizer_and_scheduler(model)
    set_grads([model[0].weight, model[1].weight], 0)
    optimizer.step()
    model[1].requires_grad_(False)
    save_dcp(model, optimizer, tmp_path, flatten)
    other, _ = make_optimizer_and_scheduler(other_model := copy.deepcopy(model))
    load_dcp(other_model, other, tmp_path, flatten)
    assert_identical(other.state_dict(), optimizer.state_dict())


@parametrize_flatten
def test_a_parameter_that_was_not_saved_needs_a_partial_load(flatten, tmp_path):
    model = make_model()
    save_dcp(model, optimizer := train(INT8(model.parameters()), 2), tmp_path, flatten)
    other = INT8((larger := copy.deepcopy(model).append(nn.Linear(2, 2))).parameters())
    with pytest.raises((ValueError, dcp.CheckpointException), match=r"2\.(weight|bias)"):
        load_dcp(larger, other, tmp_path, flatten)
    load_dcp(larger, other, tmp_path, flatten, is_partial=True)
    assert [int(other.state[p]["step"]) for p in get_params(other)] == [2, 2, 2, 0, 0]
    assert_identical(other.moments(larger[1].weight), optimizer.moments(model[1].weight))
    with pytest.raises(ValueError, match="strict=False"):
        fo.load_distributed_checkpoint(larger, other, tmp_path)
    fo.load_distributed_checkpoint(larger, other, tmp_path, strict=False)
    assert [p in other.state for p in get_params(other)] == [True, True, True, False, False]


def test_getting_a_state_dict_does_not_count_as_a_step():
    model, other_model = make_model(), make_model()
    get_state_template(other_model, other := fo.FusedAdam(other_model.parameters(), weight_decay=0.1))
    assert_training_continues_identically(model, fo.FusedAdam(model.parameters(), weight_decay=0.1), other_model, other)


IMPORT_ORDER_SCRIPT = """
import sys, torch, fused_optim
assert "torch.distributed.checkpoint" not in sys.modules
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

model = torch.nn.Linear(64, 64)
first, second = (fused_optim.FusedAdamW(model.parameters(), state_format=name) for name in ("int8", "fp32"))
model(torch.ones(64)).sum().backward()
first.step()
options = StateDictOptions(flatten_optimizer_state_dict=True)
set_optimizer_state_dict(model, second, get_optimizer_state_dict(model, first, options=options))
assert torch.equal(second.moments(model.weight)["exp_avg"], first.moments(model.weight)["exp_avg"])
"""

INCOMPATIBLE_TORCH_SCRIPT = """
import pytest, torch
import torch.distributed.checkpoint.state_dict as dcp_state_dict
make_state = dcp_state_dict._init_optim_state
dcp_state_dict._init_optim_state = lambda optimizer, new_option=None: make_state(optimizer)
import fused_optim

model = torch.nn.Linear(4, 4)
optimizer = fused_optim.FusedAdamW(model.parameters())
optimizer.load_state_dict(optimizer.state_dict())
saved = dcp_state_dict.get_optimizer_state_dict(model, torch.optim.AdamW(model.parameters()))
with pytest.raises(RuntimeError, match="_init_optim_state is not as fused-optim expects"):
    dcp_state_dict.get_optimizer_state_dict(model, optimizer)
with pytest.raises(RuntimeError, match="_init_optim_state is not as fused-optim expects"):
    dcp_state_dict.set_optimizer_state_dict(model, optimizer, saved)
"""


def test_dcp_is_patched_when_imported_after_fused_optim():
    assert subprocess.run([sys.executable, "-c", IMPORT_ORDER_SCRIPT]).returncode == 0


def test_incompatible_dcp_signature_is_rejected():
    assert subprocess.run([sys.executable, "-c", INCOMPATIBLE_TORCH_SCRIPT]).returncode == 0
