"""Replays a language model's gradients through quantized optimizers, ours and the peers', and measures the drift.

Every optimizer gets the same gradients, and none is ever resynchronized. The figures are relative L2 errors against
fp32 state: of one step's update, pooled over all steps, and of the total displacement.
"""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from fused_optim import FusedAdam, FusedLion, FusedSGD
from perf.peers import import_object
from perf.traces import MODELS, SAMPLE_SIZE, record_gradients

Update = Callable[[Tensor], Tensor]
"""Maps a gradient to the update that it causes, in units of lr."""
PEERS = {
    "int8": {"bitsandbytes, 8 bits": "bitsandbytes.optim.AdamW8bit", "torchao, 8 bits": "torchao.optim.AdamW8bit"},
    "int4": {"torchao, 4 bits": "torchao.optim.AdamW4bit"},
}
RULES: dict[str, tuple[Callable[..., torch.optim.Optimizer], dict[str, Any]]] = {
    "SGD": (FusedSGD, {"momentum": 0.9}),
    "Lion": (FusedLion, {}),
    "Adam": (FusedAdam, {}),
}
OUTLIER_STEPS = 300


def create_update(factory: Callable[..., torch.optim.Optimizer], **options: Any) -> Update:
    param = nn.Parameter(torch.zeros(SAMPLE_SIZE))
    optimizer = factory([param], lr=1.0, weight_decay=0, **options)

    def update(grad: Tensor) -> Tensor:
        param.data.zero_()
        param.grad = grad
        optimizer.step()
        return -param.detach()

    return update


def emulate_flashoptim(beta2: float) -> Update:
    """Follows the paper (arXiv 2602.23349), since the package itself runs only on a GPU."""
    m, v, step = torch.zeros(SAMPLE_SIZE // 32, 32), torch.zeros(SAMPLE_SIZE // 32, 32), 0

    def requantize(x: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        absmax = x.abs().amax(1, keepdim=True)
        return rounding(x / absmax.clamp_min(1e-30)) * absmax.half()

    def softsign(x: Tensor) -> Tensor:
        y = (254 * x / (1 + x.abs())).round() / 127
        return y / (2 - y.abs())

    def update(grad: Tensor) -> Tensor:
        nonlocal m, v, step
        step += 1
        m, v = m.lerp(grad.view_as(m), 0.1), v.lerp(grad.view_as(v).square(), 1 - beta2)
        result = m / (1 - 0.9**step) / ((v / (1 - beta2**step)).sqrt() + 1e-8)
        m, v = requantize(m, softsign), requantize(v.sqrt(), lambda x: (255 * x).round() / 255).square()
        return result.view(-1)

    return update


def create_adam_updates(beta2: float, formats: list[str]) -> Iterator[tuple[str, Update]]:
    create_adam_update = partial(create_update, betas=(0.9, beta2))
    for state_format in formats:
        yield f"ours, {state_format}", create_adam_update(FusedAdam, state_format=state_format)
        if state_format == "int8":
            yield "FlashOptim's codec", emulate_flashoptim(beta2)
        for name, path in PEERS.get(state_format, {}).items():
            with contextlib.suppress(ImportError):
                yield name, create_adam_update(import_object(path))


def replay_gradients(
    trace: Tensor, subsets: list[Tensor], reference_update: Update, updates: dict[str, Update]
) -> dict[str, list[str]]:
    # For each element: the sum over steps, and the sum of squares.
    sums = {name: torch.zeros(2, SAMPLE_SIZE, dtype=torch.float64) for name in ("exact", *updates)}
    for grad in tqdm(trace, "replaying"):
        expected = reference_update(grad)
        errors = {name: update(grad.clone()) - expected for name, update in updates.items()}
        for name, value in ({"exact": expected} | errors).items():
            sums[name][0] += value
            sums[name][1].addcmul_(value, value)

    def format_errors(name: str, subset: Tensor) -> str:
        error, total = sums[name][:, subset], sums["exact"][:, subset]
        return f"{(error[1].sum() / total[1].sum()).sqrt():.1%} / {error[0].norm() / total[0].norm():.1%}"

    return {name: [format_errors(name, subset) for subset in subsets] for name in updates}


def compute_adam_rows(trace: Tensor, is_dense: Tensor, formats: list[str]) -> Iterator[list[str]]:
    with_idle = trace.clone()
    with_idle[len(trace) // 4 :, 5::16] = 0
    for beta2 in (0.999, 0.95):
        active_errors, idle_errors = (
            replay_gradients(
                grads,
                subsets,
                create_update(torch.optim.AdamW, betas=(0.9, beta2)),
                dict(create_adam_updates(beta2, formats)),
            )
            for grads, subsets in ((trace, [torch.ones_like(is_dense), is_dense]), (with_idle, [is_dense]))
        )
        yield from ([str(beta2), name, *active_errors[name], *idle_errors[name]] for name in active_errors)


def compute_outlier_rows(trace: Tensor, is_dense: Tensor, formats: list[str]) -> Iterator[list[str]]:
    """One element in 32 has larger gradients, in every step or in one. Reports the errors of the other elements."""
    is_outlier = torch.arange(SAMPLE_SIZE) % 32 == 7
    cases = [(f"A column, {factor:,}x", slice(None), factor) for factor in (10, 100, 1000, 10_000)]
    for label, steps, factor in (*cases, ("One spike, 100,000x", slice(20, 21), 100_000)):
        grads = trace[:OUTLIER_STEPS].clone()
        grads[steps] *= torch.where(is_outlier, factor, 1)
        by_rule = []
        for rule, (optimizer_class, options) in RULES.items():
            updates = {
                f"ours, {name}": create_update(optimizer_class, state_format=name, **options) for name in formats
            }
            with contextlib.suppress(ImportError):
                updates["bitsandbytes, 8 bits"] = create_update(
                    import_object(f"bitsandbytes.optim.{rule}8bit"), **options
                )
            by_rule.append(
                replay_gradients(grads, [is_dense & ~is_outlier], create_update(optimizer_class, **options), updates)
            )
        yield from ([label, name, *(errors[name][0] for errors in by_rule)] for name in by_rule[0])


def load_or_record_gradients(model: str, steps: int, directory: Path | None) -> tuple[Tensor, Tensor]:
    if directory is None:
        return record_gradients(model, steps)
    if not (path := directory / f"{model}-{steps}.pt").exists():
        torch.save(record_gradients(model, steps), path)
    trace, is_dense = torch.load(path)
    return trace, is_dense


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.accuracy", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", default=["int8", "int4"])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--outliers", action="store_true", help="add outlier columns and spikes, for three rules")
    parser.add_argument("--traces", type=Path, help="a directory that caches the gradients, 1 GB per model")
    args = parser.parse_args()
    compute_rows = compute_outlier_rows if args.outliers else compute_adam_rows
    columns = (
        ["Outliers", "State", *RULES]
        if args.outliers
        else ["beta2", "State", "Whole model", "Dense layers", "Dense, some idle"]
    )
    print(f"| Model | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for model in args.models:
        with contextlib.redirect_stdout(sys.stderr):
            rows = list(compute_rows(*load_or_record_gradients(model, args.steps, args.traces), args.formats))
        for row in rows:
            print(f"| {model} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
