"""Compiles each rule, and each format in each role, with NVRTC, and inspects the SASS."""

import os
import re
import subprocess
from functools import partial
from importlib.metadata import files
from typing import NamedTuple

import pytest
import torch

import fused_optim as fo
from mta import report_nonfinite, sum_over_all
from mta.backends.cuda.codegen import generate_source
from mta.backends.cuda.compiler import compile_kernel
from mta.backends.cuda.runtime import Tuning
from mta.formats.encoded import FORMATS
from mta.kernel import Kernel
from mta.tracing import Granularity
from tests.support.custom_rules import Factored, ManyMoments, Transcendental
from tests.support.sampling import sample_cases

# An H100 issues about 10 instructions in the time that it moves a byte.
INSTRUCTIONS_PER_BYTE = 10


class KernelSpec(NamedTuple):
    """The inputs from which the launcher compiles one kernel."""

    name: str
    body: object
    call: str
    flushes_subnormals: bool
    unscales_gradient: bool = False

    def __str__(self):
        return f"{self.name}-{self.call}{'-unscaling' * self.unscales_gradient}".replace("format_", "")


def build_schedule(optimizer_class, **settings):
    optimizer = optimizer_class([torch.zeros(2, 2)], **settings)
    return optimizer.step_executor.partitioner.get_partition(
        optimizer, "max_grad_norm" in settings
    ).step_schedule.schedule


def make_loop_kernel(name, schedule, body, formats, template="run_loop<Body"):
    names = [f"format_{each}" for each in formats] + ["format_fp32"] * len(body.operands)
    operand_formats = (
        name if each.access == "direct" else "Factored" for name, each in zip(names, body.operands, strict=False)
    )
    return KernelSpec(name, body, f"{template}, {', '.join(operand_formats)}>", schedule.flushes_subnormals)


def make_update_kernel(optimizer_class, *formats, unscales_gradient=False, **settings):
    schedule = build_schedule(optimizer_class, **settings)
    (body,) = (each.bodies[-1] for each in schedule.passes if each.bodies[-1] and each.bodies[-1].is_update)
    kernel = make_loop_kernel(optimizer_class.__name__, schedule, body, formats)
    return kernel._replace(unscales_gradient=unscales_gradient)


def iter_pass_kernels(name, schedule):
    for index, schedule_pass in enumerate(schedule.passes):
        body, label = schedule_pass.bodies[-1], f"{name}-{index}"
        targets = [
            k for k, operand in enumerate(body.operands if body else ()) if operand.access in ("summed", "maximized")
        ]
        yield from (make_loop_kernel(label, schedule, body, (), f"reduce_slices<Body, {k}") for k in targets)
        if targets and body.iteration_domain is Granularity.ELEMENT:
            yield make_loop_kernel(label, schedule, body, (), "reduce_patches<Body")
        if body and not body.is_loop:
            yield KernelSpec(label, body, "run_scalar_bodies<Body>", False)
        elif body and not targets:
            yield make_loop_kernel(label, schedule, body, ())


@Kernel
def compute_norm(x):
    total = sum_over_all(x * x).sqrt()
    report_nonfinite(total)
    return total


make_adam_kernel = partial(make_update_kernel, fo.FusedAdamW)
NORM_SCHEDULE = compute_norm.specialize().schedule
FINAL_REDUCTION = KernelSpec("final", None, "reduce_partials<4, 4, EmptyScalarBody>", False)
# Each with the bytes that it moves per element.
BENCHMARKED_KERNELS = {
    make_adam_kernel("fp32", "fp32", "fp32", "fp32"): 28,
    make_adam_kernel("bf16", "bf16_remainder", "fp32", "fp32"): 26,
    make_adam_kernel("fp16", "fp16_master", "fp32", "fp32"): 30,
    make_adam_kernel("bf16", "bf16_stochastic", "bf16_moment", "bf16_moment"): 14,
    make_adam_kernel("fp32", "fp32", "int8_signed", "int8_positive"): 16.25,
    make_adam_kernel("bf16", "bf16_remainder", "int8_signed", "int8_positive"): 14.25,
    make_adam_kernel("bf16", "bf16_remainder", "e4m3_signed", "e4m3_positive"): 14.125,
    make_adam_kernel("fp32", "fp32", "dynamic_signed", "dynamic_positive"): 16.0625,
    make_update_kernel(fo.FusedLion, "bf16", "bf16_remainder", "int8_signed"): 12.125,
    make_loop_kernel("norm", NORM_SCHEDULE, NORM_SCHEDULE.passes[0].bodies[0], ["bf16"]): 2,
    make_adam_kernel("fp32", "fp32", "fp32", "fp32", unscales_gradient=True, max_grad_norm=1): 32,
    make_adam_kernel(
        "fp16", "fp16_master", "int8_signed", "int8_positive", unscales_gradient=True, max_grad_norm=1
    ): 20.25,
}
OPTIMIZER_CLASSES = [
    optimizer_class
    for optimizer_class in map(vars(fo).get, fo.__all__)
    if isinstance(optimizer_class, type) and "rule" in vars(optimizer_class)
]
ALL_OPTIONS = {"max_grad_norm": 1, "percentile_clipping": 5, "max_unorm": 1, "skip_zeros": True, "amsgrad": True}
MODIFIERS = {"cautious": True, "cautious_weight_decay": True, "ema_decay": 0.9, "track_norms": True}
TEMPLATE_KERNELS = [
    *iter_pass_kernels("modifiers", build_schedule(fo.FusedAdamW, max_grad_norm=1, **MODIFIERS)),
    *iter_pass_kernels("options", build_schedule(fo.FusedAdamW, **ALL_OPTIONS, state_format="int8", block_wise=False)),
    *iter_pass_kernels("factored", build_schedule(Factored)),
    make_adam_kernel("bf16", "bf16_remainder", "fp32", "fp32", "fp32", ema_decay=0.9),
    make_adam_kernel("bf16", "bf16_stochastic", "int4_signed", "int4_positive"),
    make_update_kernel(Transcendental),
    FINAL_REDUCTION,
    KernelSpec("partials", None, "reduce_slices<PartialsBody<true>, 1, format_fp32, Factored>", True),
    KernelSpec("norm", NORM_SCHEDULE.passes[1].bodies[0], "reduce_partials<1, 0, Body>", False),
]
REQUIRED_SETTINGS = {fo.FusedStableAdamW: {"lr": 1e-3}, fo.FusedCAME: {"lr": 1e-3}}
RULE_KERNELS = [
    make_update_kernel(optimizer_class, **REQUIRED_SETTINGS.get(optimizer_class, {}))
    for optimizer_class in (*OPTIMIZER_CLASSES, ManyMoments)
]
# Three formats at a time, each read and written.
_NAMES = [*FORMATS, "fp32", "fp32"]
FORMAT_KERNELS = [make_adam_kernel("fp16", *_NAMES[start : start + 3]) for start in range(0, len(FORMATS), 3)]


def compile_image(kernel, architecture, table_bytes=32760, resident_blocks=None):
    source = generate_source(kernel.body, f"MTA_KERNEL({table_bytes}, {kernel.call})", kernel.unscales_gradient)
    blocks = resident_blocks or Tuning().get_resident_blocks(kernel.body)
    return compile_kernel(source, kernel.flushes_subnormals, architecture, blocks)


def disassemble_kernel(kernel, tmp_path, **options):
    tools = {file.name: file.locate() for name in ("cuobjdump", "nvdisasm") for file in files(f"nvidia-cuda-{name}")}
    (tmp_path / "kernel.cubin").write_bytes(compile_image(kernel, 90, **options))
    environment = os.environ | {"NVDISASM_PATH": str(tools["nvdisasm"].parent)}
    command = [tools["cuobjdump"], "-sass", "-res-usage", tmp_path / "kernel.cubin"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    "kernel", [*BENCHMARKED_KERNELS, *sample_cases([*RULE_KERNELS, *TEMPLATE_KERNELS, *FORMAT_KERNELS], 2)], ids=str
)
def test_kernel_uses_wide_loads_and_no_local_memory(kernel, tmp_path):
    sass = disassemble_kernel(kernel, tmp_path)
    assert "STACK:0 " in sass and "LOCAL:0 " in sass
    assert not re.search(r"\b(LDL|STL)\b", sass)
    if kernel.call.startswith(("run_loop", "reduce_patches")) and kernel.body.read_mask & ~kernel.body.get_access_mask(
        "broadcast"
    ):
        assert re.search(r"LDG\.E\.128", sass)


def extract_aligned_loop(sass):
    """Returns the instructions on the shortest path through one iteration of the loop over full, aligned tiles."""
    instructions = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", sass)}

    def get_successors(address):
        jump = re.search(r"\bBRA\b.*0x([0-9a-f]+)", instructions[address])
        is_unconditional = not instructions[address].startswith("@") and not re.search(
            r"BRA\.DIV|BRA !?U?P", instructions[address]
        )
        return ([int(jump[1], 16)] if jump else []) + (
            [] if is_unconditional and (jump or "EXIT" in instructions[address]) else [address + 16]
        )

    def find_shortest_cycle(start):
        paths = [[start]]
        visited = set()
        for path in paths:
            for address in get_successors(path[-1]):
                if address == start:
                    return path
                if address not in visited and address in instructions:
                    visited.add(address)
                    paths.append([*path, address])
        return None

    # The last wide load of the aligned path is on no cycle that skips the arithmetic.
    cycles = [
        cycle
        for address, text in instructions.items()
        if "LDG.E.128" in text and (cycle := find_shortest_cycle(address))
    ]
    arithmetic_cycles = [cycle for cycle in cycles if any("FFMA" in instructions[address] for address in cycle)]
    return [instructions[address] for address in sorted(min(arithmetic_cycles, key=len))]


@pytest.mark.parametrize(("kernel", "bytes_per_element"), BENCHMARKED_KERNELS.items(), ids=str)
def test_aligned_loop_is_within_the_instruction_and_register_budget(kernel, bytes_per_element, tmp_path):
    sass = disassemble_kernel(kernel, tmp_path)
    loop = extract_aligned_loop(sass)
    wide_accesses = [line for line in loop if re.search(r"(LDG|STG)\.E\.(64|128)", line)]
    moved_bytes = sum(int(re.search(r"\.E\.(\d+)", line)[1]) // 8 for line in wide_accesses)
    assert moved_bytes == 8 * int(bytes_per_element)  # All but the scales.
    assert len(loop) / 8 <= INSTRUCTIONS_PER_BYTE * bytes_per_element
    assert sum("BSSY" in line for line in loop) < 8  # A branch for each element would make the warp diverge.
    assert int(re.search(r"REG:(\d+)", sass)[1]) <= 80  # Three blocks on each multiprocessor.


def test_int8_adamw_takes_under_95_instructions_per_element(tmp_path):
    kernel = make_adam_kernel("bf16", "bf16_remainder", "int8_signed", "int8_positive")
    assert len(extract_aligned_loop(disassemble_kernel(kernel, tmp_path))) / 8 < 95


@pytest.mark.parametrize("kernel", BENCHMARKED_KERNELS, ids=str)
def test_a_tile_issues_all_its_loads_before_it_uses_any(kernel, tmp_path):
    loop = extract_aligned_loop(disassemble_kernel(kernel, tmp_path))
    last_load = max(index for index, line in enumerate(loop) if "LDG" in line)
    pending_registers = set()
    for line in loop[: last_load + 1]:
        registers = [int(number) for number in re.findall(r"\bR(\d+)", line)]
        assert not pending_registers.intersection(registers), line
        if "LDG" in line:
            width = 4 if ".128" in line else 2 if "LDG.E.64" in line else 1
            pending_registers.update(range(registers[0], registers[0] + width))


def test_a_kernel_that_would_spill_gets_more_registers(tmp_path):
    kernel = make_adam_kernel("bf16", "bf16_remainder", "fp32", "fp32")
    # Where a driver is installed, NVRTC has the kernel in its cache the second time, and prints no log.
    for _ in range(2):
        compile_kernel.cache_clear()
        sass = disassemble_kernel(kernel, tmp_path, resident_blocks=5)
        assert "STACK:0 " in sass
        assert int(re.search(r"REG:(\d+)", sass)[1]) > 65536 // (5 * 256)


@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("kernel", sample_cases([*TEMPLATE_KERNELS, *FORMAT_KERNELS], 5), ids=str)
def test_kernel_compiles_for_other_architectures(kernel, architecture):
    assert compile_image(kernel, architecture, table_bytes=4096).startswith(b"\x7fELF")


def test_a_gpu_newer_than_the_compiler_gets_ptx():
    assert b".entry multi_tensor_apply" in compile_image(FINAL_REDUCTION, 990)


def test_compilation_errors_name_the_cause():
    with pytest.raises(RuntimeError, match="format_missing"):
        compile_image(make_adam_kernel("missing"), 90)
    with pytest.raises(RuntimeError, match="too old"):
        compile_image(FINAL_REDUCTION, 61)
