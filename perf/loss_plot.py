"""Plots the example's loss with fp32 and with 8-bit state, over several seeds."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

from examples import train

SMOOTHING_STEPS = 50


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.loss_plot", description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for state_format, style in (("fp32", "-"), ("int8", "--")):
        options = ["--state-format", state_format, "--steps", str(args.steps)]
        losses = torch.tensor(
            [train.train(train.parse_arguments([*options, "--seed", str(seed)]))[2] for seed in range(args.seeds)]
        )
        smoothed = losses.unfold(1, SMOOTHING_STEPS, 1).mean(2)
        steps = range(SMOOTHING_STEPS, args.steps + 1)
        axes.plot(steps, smoothed.mean(0), style, label=f"{state_format} state: mean and range of {args.seeds} seeds")
        axes.fill_between(steps, smoothed.amin(0), smoothed.amax(0), alpha=0.2)
        print(f"{state_format}: final losses {', '.join(f'{loss:.4f}' for loss in smoothed[:, -1])}")
    axes.set(xlabel="step", ylabel=f"loss, mean of {SMOOTHING_STEPS} steps")
    axes.legend()
    figure.savefig(args.image, dpi=90)


if __name__ == "__main__":
    main()
