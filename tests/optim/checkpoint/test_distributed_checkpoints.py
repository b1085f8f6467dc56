"""torch.distributed.checkpoint: saving on two ranks, and loading on any number."""

import subprocess
import sys
import tarfile
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

import fused_optim as fo
from fused_optim.checkpoint.saved_groups import FORMAT_VERSION
from fused_optim.compat import apex, msamp
from fused_optim.compat.bitsandbytes import optim as bnb
from tests.optim.distributed.test_distributed import gather_tensors, train_sharded
from tests.support.assertions import assert_close, assert_identical
from tests.support.process_launcher import run_on_ranks
from tests.support.training import clone_params, get_params, make_params, save_and_load, train

INT8 = partial(fo.FusedAdamW, state_format="int8")
FROM_AND_TO_INT4 = (("int4", partial(fo.FusedAdamW, state_format="int4"), "int8"), ("to int4", INT8, "int4"))
SETUPS = {
    "int8": (torch.bfloat16, {"state_format": "int8"}),
    "int4": (torch.bfloat16, {"state_format": "int4"}),
    "fp8": (torch.float16, {"state_format": ("fp8_e4m3", "fp16")}),
    "per tensor": (torch.float32, {"state_format": "int8", "block_wise": False}),
}


def build_model_and_optimizer(setup):
    """The first weight has block-aligned rows and is tied to the last. The second one's shards end inside blocks."""
    dtype, options = SETUPS[setup]
    model = nn.Sequential(
        nn.Embedding(67, 128), nn.Linear(129, 65), nn.Linear(8, 1), nn.Linear(128, 67, bias=False)
    ).to(dtype)
    model[3].weight = model[0].weight
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = fo.FusedAdamW(model.parameters(), max_grad_norm=50.0, **options)
    optimizer.override(model[2].weight, lr=0.1)
    optimizer.reshardable_state_dict = True
    return model, optimizer


def gather_decoded_state(optimizer):
    moments = [gather_tensors(optimizer.moments(p).values()) for p in get_params(optimizer)]
    return {"weights": gather_tensors(optimizer.fp32_weights()), "moments": moments}


def assert_within_one_quantization_step(moments, expected, setup):
    fraction_of_max, rtol = (0.2, 0.5) if setup == "int4" else (0.0142, 0.08)
    assert_close(moments[:1], expected[:1], rtol=0, atol=fraction_of_max * expected[0].abs().max().item())
    # int4 raises the smallest values of a block to its lowest code.
    assert_close(moments[1:], expected[1:], rtol=rtol, atol=expected[1].max().item() / 25 * (setup == "int4"))


def get_checkpoint(model, optimizer, **options):
    return dict(
        zip(("model", "optimizer"), get_state_dict(model, optimizer, options=StateDictOptions(**options)), strict=True)
    )


def _train_and_save(setup, directory):
    model, optimizer = build_model_and_optimizer(setup)
    dcp.save(get_checkpoint(model, train_sharded(optimizer, range(3))), checkpoint_id=directory)
    return gather_decoded_state(optimizer), gather_decoded_state(train_sharded(optimizer, range(3, 6)))


def _load_and_train(setup, directory):
    torch.manual_seed(1)
    model, optimizer = build_model_and_optimizer(setup)
    dcp.load(state := get_checkpoint(model, optimizer), checkpoint_id=directory)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return gather_decoded_state(optimizer), gather_decoded_state(train_sharded(optimizer, range(3, 6)))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("setup", SETUPS)
def test_save_on_two_ranks_and_load_on_any(setup, tmp_path):
    (saved, continued), _ = run_on_ranks(2, _train_and_save, setup, tmp_path)
    assert_identical(run_on_ranks(2, _load_and_train, setup, tmp_path)[0], (saved, continued))
    for loaded, loaded_continued in (
        run_on_ranks(1, _load_and_train, setup, tmp_path)[0],
        run_on_ranks(3, _load_and_train, setup, tmp_path)[0],
        _load_and_train(setup, tmp_path),
    ):
        assert_identical(loaded["weights"], saved["weights"])
        for index, (moments, expected) in enumerate(zip(loaded["moments"], saved["moments"], strict=True)):
            if index != 1 or setup == "per tensor":
                assert_identical(moments, expected)
            assert_within_one_quantization_step(moments, expected, setup)
        assert_close(loaded_continued["weights"], continued["weights"], atol=5e-3)

    metadata = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    aligned = [entry for key, entry in metadata.items() if key.startswith("optimizer.state.0.weight.exp_avg")]
    assert (
        sum(entry.size.numel() * entry.properties.dtype.itemsize for entry in aligned)
        <= {"fp8": 3.07, "int4": 1.13}.get(setup, 2.13) * 67 * 128
    )


def _resume_from_full_state_dict(setup):
    model, optimizer = build_model_and_optimizer(setup)
    state = get_checkpoint(model, train_sharded(optimizer, range(3)), full_state_dict=True)
    other_model, other = build_model_and_optimizer(setup)
    options = StateDictOptions(full_state_dict=True)
    set_state_dict(
        other_model, other, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options
    )
    assert_identical(
        gather_decoded_state(train_sharded(other, [3])), gather_decoded_state(train_sharded(optimizer, [3]))
    )


@pytest.mark.parametrize("setup", ["int8", "int4"])
def test_resume_from_a_full_state_dict_is_exact(setup):
    run_on_ranks(2, _resume_from_full_state_dict, setup)


def _load_unsharded(setup, saved):
    _, optimizer = build_model_and_optimizer(setup)
    optimizer.load_state_dict(saved)
    return gather_decoded_state(optimizer)["moments"]


@pytest.mark.parametrize("setup", ["int8", "int4"])
def test_a_checkpoint_of_one_process_loads_into_shards(setup):
    _, optimizer = build_model_and_optimizer(setup)
    optimizer.reshardable_state_dict = False
    train_sharded(optimizer, range(3))
    loaded, _ = run_on_ranks(2, _load_unsharded, setup, optimizer.state_dict())
    for moments, expected in zip(loaded, gather_decoded_state(optimizer)["moments"], strict=True):
        assert_within_one_quantization_step(moments, expected, setup)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs one GPU per rank")
@pytest.mark.exhaustive
def test_the_example_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    losses = []
    for ranks in ("2", "1"):
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node",
            ranks,
        ]
        output = subprocess.check_output(
            [*launcher, "examples/fsdp2.py", "--checkpoint", tmp_path, "--steps", "20"], text=True
        )
        losses.append(float(output.split("step 0: loss ")[1][:5]))
    assert losses[1] < 0.9 * losses[0]


def test_getting_the_first_state_dict_changes_no_weight():
    model = nn.Linear(4, 4)
    before, optimizer = (
        clone_params(model.parameters()),
        fo.FusedAdamW(model.parameters(), weight_decay=0.1, capturable=True),
    )
    optimizer.override(model.weight, lr=0.01)
    get_state_dict(model, optimizer)
    assert_identical(list(model.parameters()), before)
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_a_flattened_checkpoint_keeps_the_order_of_its_blocks():
    def make_model_and_optimizer():
        model = nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last)
        return model, fo.FusedAdamW(model.parameters(), state_format="int8")

    (model, optimizer), (other_model, other) = make_model_and_optimizer(), make_model_and_optimizer()
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, state = get_state_dict(model, train(optimizer, 2), options=options)
    set_state_dict(other_model, other, model_state_dict=weights, optim_state_dict=state, options=options)
    assert_identical(other.moments(other_model.weight), optimizer.moments(model.weight))


def resume_zero_redundancy():
    adapters = (bnb.AdamW8bit, msamp.LBAdamW, apex.optimizers.FusedNovoGrad)
    for optimizer_class in (fo.FusedAdamW, partial(fo.FusedAdamW, state_format="int8"), *adapters):
        first = train(
            ZeroRedundancyOptimizer(make_params([5000, 5000], dtype=torch.bfloat16), optimizer_class, lr=1e-2), 3
        )
        second = ZeroRedundancyOptimizer(clone_params(get_params(first)), optimizer_class, lr=1e-2)
        third = ZeroRedundancyOptimizer(clone_params(get_params(first)), optimizer_class, lr=1e-2)
        for source, target in ((first, second), (second, third)):  # Saved again before any step.
            source.consolidate_state_dict(0)
            saved = [save_and_load(source.state_dict()) if dist.get_rank() == 0 else None]
            dist.broadcast_object_list(saved)
            target.load_state_dict(saved[0])
        assert_identical(get_params(train(third, 3)), get_params(train(first, 3)))


def test_resuming_under_zero_redundancy_optimizer():
    assert run_on_ranks(2, resume_zero_redundancy) == [None, None]


def make_fsdp2_model_and_optimizer(optimizer_class):
    """The biases have the same shapes as the gradient norm history and as a per-tensor scale."""
    model = fully_shard(nn.Sequential(nn.Linear(64, 100), nn.Linear(100, 1)), mesh=init_device_mesh("cpu", (2,)))
    return model, optimizer_class(model.parameters())


def resume_auxiliary_state(directory):
    tensorwise = {"state_format": "int8", "block_wise": False, "min_quantized_size": 0}
    optimizer_classes = (
        partial(fo.FusedAdamW, percentile_clipping=5),
        partial(fo.FusedAdamW, **tensorwise),
        msamp.LBAdamW,
    )
    for index, optimizer_class in enumerate(optimizer_classes):
        (model, optimizer), (other_model, other) = (
            make_fsdp2_model_and_optimizer(optimizer_class),
            make_fsdp2_model_and_optimizer(optimizer_class),
        )
        optimizer.override(model[0].weight, lr=0.5, betas=(0.5, 0.6))
        train_sharded(optimizer, range(2))
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=directory / str(index))
        dcp.load(state := get_optimizer_state_dict(other_model, other), checkpoint_id=directory / str(index))
        set_optimizer_state_dict(other_model, other, state)
        assert other.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
        for p, q in zip(get_params(other), get_params(optimizer), strict=True):
            assert_identical(other.state[p], optimizer.state[q])

    (model, torch_optimizer), (other_model, other) = (
        make_fsdp2_model_and_optimizer(torch.optim.AdamW),
        make_fsdp2_model_and_optimizer(fo.FusedAdamW),
    )
    train_sharded(torch_optimizer, range(2))
    dcp.save(get_optimizer_state_dict(model, torch_optimizer), checkpoint_id=directory / "torch")
    state, planner = get_optimizer_state_dict(other_model, other), dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=directory / "torch", planner=planner)
    set_optimizer_state_dict(other_model, other, state)
    assert_identical(
        other.state[other_model[0].weight]["exp_avg"], torch_optimizer.state[model[0].weight]["exp_avg"].to_local()
    )


def test_overrides_auxiliary_tensors_and_torch_checkpoints_resume(tmp_path):
    assert run_on_ranks(2, resume_auxiliary_state, tmp_path) == [None, None]


def convert_shards(directory):
    """Converts torch's AdamW to int8, and int8 to fp32, by each load path. `load_state_dict` is the reference."""
    for name, source, target in (("torch", torch.optim.AdamW, "int8"), ("int8", INT8, "fp32"), *FROM_AND_TO_INT4):
        model, _ = build_model_and_optimizer("int8")
        optimizer = train_sharded(source(model.parameters()), range(3))
        dcp.save(get_checkpoint(model, optimizer), checkpoint_id=directory / name)
        full_state = get_checkpoint(model, optimizer, full_state_dict=True)["optimizer"]
        expected, *others = (fo.FusedAdamW(model.parameters(), state_format=target) for _ in range(5))
        expected.load_state_dict(optimizer.state_dict())

        fo.load_distributed_checkpoint(model, others[0], directory / name)
        state, planner = get_checkpoint(model, others[1]), dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(state, checkpoint_id=directory / name, planner=planner)
        set_optimizer_state_dict(model, others[1], state["optimizer"])
        set_optimizer_state_dict(model, others[2], full_state, options=StateDictOptions(full_state_dict=True))
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_optimizer_state_dict(model, others[3], {} if dist.get_rank() else full_state, options=options)
        for other in others:
            assert_identical(gather_decoded_state(other), gather_decoded_state(expected))


def test_shards_are_converted_from_another_format(tmp_path):
    assert run_on_ranks(2, convert_shards, tmp_path) == [None, None]


def resume_zero_redundancy_with_an_override():
    for optimizer_class in (fo.FusedAdamW, apex.optimizers.FusedAdam):
        first = ZeroRedundancyOptimizer(make_params([5000, 5000, 4500, 4500]), optimizer_class, lr=1e-2)
        first.optim.override(get_params(first.optim)[-1], lr=0.5)
        train(first, 2)
        get_params(first)[0].grad = None
        first.step()
        first.consolidate_state_dict(0)
        saved = [save_and_load(first.state_dict()) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
        second = ZeroRedundancyOptimizer(clone_params(get_params(first)), optimizer_class, lr=1.0)
        second.load_state_dict(saved[0])
        unwrapped = optimizer_class(clone_params(get_params(first)))
        unwrapped.load_state_dict(saved[0])
        for resumed in (train(second, 2), train(unwrapped, 2), train(first, 2))[:2]:
            assert_identical(get_params(resumed), get_params(first))


def test_zero_redundancy_optimizer_keeps_overrides_and_missed_steps():
    assert run_on_ranks(2, resume_zero_redundancy_with_an_override) == [None, None]


def make_fsdp1_model_and_optimizer(use_orig_params, dtype=torch.float32, optimizer_class=fo.FusedAdamW):
    torch.manual_seed(0)
    model = FullyShardedDataParallel(
        nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64)).to(dtype),
        auto_wrap_policy=lambda module, recurse, nonwrapped_numel: True,
        use_orig_params=use_orig_params,
        device_id=torch.device("cpu"),
    )
    return model, optimizer_class(model.parameters())


def train_fsdp1(model, optimizer):
    for _ in range(2):
        model(torch.ones(2, 64, dtype=get_params(optimizer)[0].dtype)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [p.detach() for p in get_params(optimizer)]


def resume_fsdp1():
    for use_orig_params, flatten in ((True, False), (True, True), (False, False), (False, True)):
        (model, optimizer), (other_model, other) = (
            make_fsdp1_model_and_optimizer(use_orig_params),
            make_fsdp1_model_and_optimizer(use_orig_params),
        )
        optimizer.override(get_params(optimizer)[1], lr=0.1)
        train_fsdp1(model, optimizer)
        options = StateDictOptions(flatten_optimizer_state_dict=flatten, full_state_dict=True)
        weights, state = get_state_dict(model, optimizer, options=options)
        set_state_dict(other_model, other, model_state_dict=weights, optim_state_dict=state, options=options)
        assert_identical(train_fsdp1(other_model, other), train_fsdp1(model, optimizer))


def test_resuming_under_fsdp1():
    assert run_on_ranks(2, resume_fsdp1) == [None, None]


def resume_compressed_state_under_fsdp1(directory):
    for index, (use_orig_params, optimizer_class) in enumerate(product((True, False), (INT8, bnb.AdamW8bit))):
        (model, optimizer), (other_model, other) = (
            make_fsdp1_model_and_optimizer(use_orig_params, torch.bfloat16, optimizer_class) for _ in range(2)
        )
        train_fsdp1(model, optimizer)
        dcp.save(get_checkpoint(model, optimizer), checkpoint_id=directory / str(index))
        dcp.load(state := get_checkpoint(other_model, other), checkpoint_id=directory / str(index))
        set_state_dict(other_model, other, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert_identical(other.fp32_weights(), optimizer.fp32_weights())
        for p, q in zip(get_params(other), get_params(optimizer), strict=True):
            loaded, expected = list(other.moments(p).values()), list(optimizer.moments(q).values())
            if q.numel():
                assert_close(loaded[:1], expected[:1], rtol=0, atol=0.0142 * expected[0].abs().max().item())
                assert_close(loaded[1:], expected[1:], rtol=0.08, atol=0)


def test_quantized_state_and_masters_resume_under_fsdp1(tmp_path):
    assert run_on_ranks(2, resume_compressed_state_under_fsdp1, tmp_path) == [None, None]


def make_fixture_model_and_optimizer(name, is_reversed):
    """The model of v*_distributed.tar.gz. Only its first weight has block-aligned rows."""
    model = nn.Sequential(nn.Linear(64, 4), nn.Conv2d(5, 6, 3, bias=False)).bfloat16()
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model.to(memory_format=torch.channels_last)
    options = {"int4": {"state_format": "int4"}, "per_tensor": {"block_wise": False}}.get(name, {})
    return model, INT8(list(model.parameters())[:: -1 if is_reversed else 1], min_quantized_size=100, **options)


def resume_from_fixtures(directories):
    for directory in directories:
        for name, values in torch.load(directory / "expected.pt").items():
            for is_reversed, is_streamed in ((False, False), (True, False), (True, True)):
                model, optimizer = make_fixture_model_and_optimizer(name, is_reversed)
                state = get_checkpoint(model, optimizer, flatten_optimizer_state_dict="flattened" in name)
                model_key = "model" if directory.parent.name == "1" else f"model_{name}"
                dcp.load({model_key: state["model"]}, checkpoint_id=directory)
                if is_streamed:
                    fo.load_distributed_checkpoint(model, optimizer, directory, key=name)
                else:
                    dcp.load({name: state["optimizer"]}, checkpoint_id=directory)
                    set_optimizer_state_dict(model, optimizer, state["optimizer"])
                params = list(model.parameters())
                assert_identical(gather_tensors(optimizer.fp32_weights(params)), values["weights"])
                assert_identical([gather_tensors(optimizer.moments(p).values()) for p in params], values["moments"])
                assert [int(optimizer.state[p]["step"]) for p in params] == [3, 3, 3]
                overrides = f'[[{2 if is_reversed else 0}, {{"lr": 0.1}}]]' if "overrides" in name else "[]"
                assert optimizer.state_dict()["param_groups"][0]["overrides"] == overrides


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_released_checkpoints_load_without_loss(tmp_path):
    directories = [tmp_path / str(version) for version in range(1, FORMAT_VERSION + 1)]
    for directory in directories:
        path = Path(__file__).parents[2] / "data/checkpoints" / f"v{directory.name}_distributed.tar.gz"
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="data")
    resume_from_fixtures([each / "one_process" for each in directories])
    assert run_on_ranks(2, resume_from_fixtures, [each / "two_ranks" for each in directories]) == [None, None]


def train_with_an_idle_shard(optimizer):
    (weight,) = get_params(optimizer)
    for step in range(4):
        weight.grad = None if dist.get_rank() and step else torch.full_like(weight, 100.0 if step else 1.0)
        optimizer.step()
    weight.grad = None


def resume_shards_that_differ(directory):
    """The rows of 70 elements end inside blocks, so the checkpoint has copies of the scales."""
    mesh, expected = init_device_mesh("cpu", (2,)), {}
    for name, dim, options in (
        ("blocks", 0, {}),
        ("rows", 0, {"block_wise": False}),
        ("columns", 1, {"block_wise": False}),
    ):
        model = nn.ParameterList([distribute_tensor(torch.zeros(65, 70), mesh, [Shard(dim)])])
        optimizer, *others = (INT8(model.parameters(), percentile_clipping=50, **options) for _ in range(4))
        train_with_an_idle_shard(optimizer)
        for other, flatten in zip(others, (False, True), strict=False):
            dcp.save(
                get_checkpoint(model, optimizer, flatten_optimizer_state_dict=flatten), checkpoint_id=directory / name
            )
            dcp.load(get_checkpoint(model, other, flatten_optimizer_state_dict=flatten), checkpoint_id=directory / name)
        fo.load_distributed_checkpoint(model, others[2], directory / name)
        for other in others:
            assert_identical(other.state[model[0]], optimizer.state[model[0]])
            assert other.state[model[0]]["step"] == (1 if dist.get_rank() else 4)
        expected[name] = gather_tensors(optimizer.moments(model[0]).values())
    return expected


def test_dcp_load_alone_restores_shards_that_have_missed_steps(tmp_path):
    for name, expected in run_on_ranks(2, resume_shards_that_differ, tmp_path)[0].items():
        model = nn.ParameterList([torch.zeros(65, 70)])
        fo.load_distributed_checkpoint(model, optimizer := fo.FusedAdamW(model.parameters()), tmp_path / name)
        assert_identical(list(optimizer.moments(model[0]).values()), expected)
