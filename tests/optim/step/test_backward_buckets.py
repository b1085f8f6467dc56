"""The stream synchronization and the host overhead of each bucket of `step_in_backward`."""

from unittest import mock

import torch
from torch import nn

import fused_optim as fo
from fused_optim.step import partition, sparse
from tests.support.assertions import assert_identical
from tests.support.training import make_params, take_snapshot


def test_a_step_in_backward_waits_for_a_gradient_that_fsdp2_offloads(monkeypatch):
    weight = torch.zeros(4, requires_grad=True)
    weight.device_mesh = mock.Mock(device_type="cuda")
    copy_stream = mock.Mock(synchronize=lambda: weight.grad.fill_(2))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: copy_stream)
    (optimizer := fo.FusedSGD([weight], lr=1.0)).step_in_backward(bucket_bytes=0)
    weight.backward(torch.full_like(weight, torch.nan))
    optimizer.step()
    assert weight.tolist() == [-2] * 4


def test_a_freed_sharded_gradient_is_recorded_on_the_kernels_stream(cuda_device):
    weight = torch.zeros(4, device="cuda", requires_grad=True)
    weight.device_mesh = mock.Mock(device_type="cuda")
    (optimizer := fo.FusedSGD([weight], lr=1.0)).step_in_backward(bucket_bytes=0)
    with mock.patch.object(torch.Tensor, "record_stream") as record_stream:
        weight.backward(torch.ones_like(weight))
    optimizer.step()
    record_stream.assert_called_once_with(torch.cuda.current_stream())
    assert weight.tolist() == [-1] * 4


def test_a_bucket_with_a_sparse_gradient_inspects_only_its_own_parameters():
    def run_steps(in_backward):
        tables = make_params([(4, 8)] * 20)
        optimizer = fo.FusedAdagrad([{"params": tables[:5]}, {"params": tables[5:]}])
        optimizer.override(tables[7], lr=0.5)
        optimizer.step_in_backward(in_backward, bucket_bytes=0)
        with mock.patch.object(sparse, "has_sparse_gradient", wraps=sparse.has_sparse_gradient) as sparse_check_spy:
            sum(nn.functional.embedding(torch.tensor([1]), table, sparse=True).sum() for table in tables).backward()
            optimizer.step()
        assert sparse_check_spy.call_count <= 2 * len(tables)
        return take_snapshot(optimizer)

    assert_identical(run_steps(True), run_steps(False))


def test_the_first_step_in_backward_reads_the_groups_once_for_all_buckets():
    def count_reads_per_group(group_count):
        params = make_params([4] * group_count)
        (optimizer := fo.FusedAdamW([{"params": [param]} for param in params])).step_in_backward(bucket_bytes=0)
        with mock.patch.object(partition, "split_by_overrides", wraps=partition.split_by_overrides) as split:
            torch.stack(params).sum().backward()
        assert len(optimizer.state) == group_count
        return split.call_count / group_count

    assert count_reads_per_group(20) == count_reads_per_group(2) <= 2
