"""Parameters, reproducible gradients, training steps and snapshots of an optimizer."""

import copy
import io

import torch


def make_params(shapes, device="cpu", dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def clone_params(params, dtype=None, device=None):
    return [
        p.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format).requires_grad_() for p in params
    ]


def set_grads(params, step, size=1.0, rounded_to=None):
    """Sets random gradients that depend only on `step` and on the parameters' shapes."""
    generator = torch.Generator().manual_seed(1000 + step)
    for p in params:
        grad = size * torch.randn(p.shape, generator=generator, dtype=torch.complex64 if p.is_complex() else None)
        p.grad = grad.to(rounded_to or grad.dtype).to(p.device, p.dtype)


def get_params(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def train(optimizer, steps, **gradients):
    for step in range(steps) if isinstance(steps, int) else steps:
        set_grads(get_params(optimizer), step, **gradients)
        optimizer.step()
    return optimizer


def take_snapshot(optimizer):
    """Returns a deep copy of the weights and the per-parameter state."""
    return copy.deepcopy([[p.detach() for p in get_params(optimizer)], optimizer.state_dict()["state"]])


def take_full_snapshot(optimizer):
    """As `take_snapshot`, and includes the parameter groups."""
    return copy.deepcopy([[p.detach() for p in get_params(optimizer)], optimizer.state_dict()])


def flatten_keys(nested):
    """Joins the keys of nested dicts with dots."""
    flat = {}
    for key, value in nested.items():
        children = flatten_keys(value).items() if isinstance(value, dict) else None
        flat |= {str(key): value} if children is None else {f"{key}.{name}": child for name, child in children}
    return flat


def get_saved_state(optimizer, index=0):
    """Returns one parameter's entry of a checkpoint, with dotted keys."""
    return flatten_keys(optimizer.state_dict()["state"][index])


def save_and_load(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def make_overflow_flag(device, value=0):
    return torch.full((1,), value, dtype=torch.int32, device=device)


class ForwardingWrapper:
    """An optimizer wrapper like those of trainers, which forwards attribute reads but not writes."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self, closure=None):
        return self.inner.step(closure)
