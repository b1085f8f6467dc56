"""The command line: checks this installation, or runs a program with the adapters installed."""

import argparse
import platform
import sys
from importlib.metadata import version
from pathlib import Path

import torch

import mta
from fused_optim import FusedAdamW
from fused_optim.compat._install import LIBRARIES
from fused_optim.compat._run import run_program


def compute_error_against_torch(device: str, state_format: str) -> float:
    """The L2 error of the weights after ten steps with clipping, relative to the norm of their total update."""
    generator = torch.Generator().manual_seed(0)
    initial_param = torch.randn(3, 3333, generator=generator)
    param, reference = initial_param.to(device, copy=True), initial_param.double()
    optimizer = FusedAdamW([param], lr=0.01, state_format=state_format, max_grad_norm=1.0)
    torch_optimizer = torch.optim.AdamW([reference], lr=0.01)
    for _ in range(10):
        grad = torch.randn(initial_param.shape, generator=generator)
        param.grad, reference.grad = grad.to(device), grad.double()
        torch.nn.utils.clip_grad_norm_(reference, 1.0)
        optimizer.step()
        torch_optimizer.step()
    return float((param.cpu() - reference).norm() / (reference - initial_param).norm())


def check_installation() -> int:
    """Prints the versions, the devices and the error against torch. Returns 1 if any check failed."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    print(f"fused-optim {version('fused-optim')}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"CPU: {mta.instruction_set()} (of {', '.join(mta.instruction_sets())}), {torch.get_num_threads()} threads")
    print(f"GPU: {', '.join(torch.cuda.get_device_name(gpu) for gpu in gpus) or 'none'}")
    failure_count = 0
    for device in ("cpu", *gpus):
        for state_format, tolerance in (("fp32", 1e-4), ("int8", 3e-2)):
            error = compute_error_against_torch(device, state_format)
            failure_count += not error < tolerance
            print(f"{device}, {state_format} AdamW: {'ok' if error < tolerance else 'FAILED'} (error {error:.1e})")
    return int(failure_count > 0)


def main() -> int:
    """Runs the command in `sys.argv`, and returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m fused_optim", description="Without a command, checks this installation on each device."
    )
    # Some launchers put this flag before all other arguments. It is forwarded to the program.
    for flag in ("--local-rank", "--local_rank"):
        parser.add_argument(flag, dest="rank", type=f"{flag}={{}}".format, help=argparse.SUPPRESS)
    run_parser = parser.add_subparsers(dest="command").add_parser(
        "run",
        usage="python -m fused_optim run [--only LIBRARY] (SCRIPT | -m MODULE) [ARGS]",
        help=f"runs a program with our optimizers replacing those of {', '.join(LIBRARIES)}",
    )
    run_parser.add_argument("--only", action="append", choices=LIBRARIES, help="the library to replace; repeatable")
    run_parser.add_argument("-m", action="store_true", dest="is_module", help="runs a module, as python -m does")
    run_parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    options = parser.parse_args()
    if options.command is None:
        return check_installation()
    if not options.program:
        run_parser.error("name a script, or a module after -m")
    program, *arguments = options.program
    if not options.is_module and not Path(program).exists():
        run_parser.error(f"there is no file {program!r}")
    rank = [options.rank] if options.rank else []
    run_program(options.only or LIBRARIES, program, [*rank, *arguments], is_module=options.is_module)
    return 0


if __name__ == "__main__":
    sys.exit(main())
