"""Random expressions, and each function on special values, match eager torch."""

import itertools
import math
import random

import pytest
import torch

import mta
from mta.tracing.elementwise import ELEMENTWISE
from tests.support.assertions import compute_ulp_error

UNARY = {
    "neg": lambda x: -x,
    "abs": abs,
    "sqrt": lambda x: x.abs().sqrt(),
    "rsqrt": lambda x: (x.abs() + 0.1).rsqrt(),
    "exp": lambda x: x.clamp(max=8).exp(),
    "log": lambda x: x.abs().log(),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "square": torch.square,
    "reciprocal": torch.reciprocal,
    "cube": lambda x: x**3,
    "sign": lambda x: x.sign().where(x == x, x),
    "nan_to_num": lambda x: x.nan_to_num(2.0, 3.0, -4.0),
    "isnan": lambda x: x.where(~x.isnan(), 1.5),
    "isfinite": lambda x: x.masked_fill(x.isfinite().logical_not(), 0.5),
    "ones_like": lambda x: torch.ones_like(x) - x,
    "full_like": lambda x: torch.full_like(x, 0.3) + torch.zeros_like(x),
    "clamp": lambda x: x.clamp(-0.5, 0.7),
    "clamp_min": lambda x: x.clamp_min(-0.2).clamp_max(0.9),
    "numel": lambda x: x / x.numel(),
}
BINARY = {
    "add": lambda x, y: x.add(y, alpha=0.3),
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "atan2": torch.atan2,
    "pow": lambda x, y: x.abs() ** y.clamp(-2, 2),
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "copysign": lambda x, y: x.copysign(y.nan_to_num(1.0, 1.0, -1.0) + 0.01),
}
TERNARY = {
    "addcmul": lambda x, y, z: x.addcmul(y, z, value=0.7),
    "addcdiv": lambda x, y, z: x.addcdiv(y, z, value=-2),
    "lt": lambda x, y, z: torch.where((x < y) | (z >= 1), y, z),
    "gt": lambda x, y, z: torch.where((x > y) & (z <= 1), x, z),
    "ne": lambda x, y, z: z * (x != y) + (x == z),
    "lerp": lambda x, y, z: torch.lerp(x, y, z.sigmoid()),
}
REDUCTIONS = {
    f"{name} {dim}": lambda x, name=name, dim=dim: getattr(x, name)(**{"dim": dim, "keepdim": True} if dim else {})
    for name in ("sum", "mean", "amax", "amin", "norm")
    for dim in (None, -1, -2, (-2, -1))
}
FUNCTIONS = UNARY | BINARY | TERNARY | REDUCTIONS
SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -3.0, 2.5, -2.5, 1e-20, 1e20, -1e20, math.inf, -math.inf, math.nan]
# The largest has several chunks on either device.
SHAPES = [(3, 5), (1, 1), (2, 3, 37), (17, 1), (259, 263)]


def generate_expression(rng, depth, has_special_values):
    """Returns a tree of function names. Every node is an array, so that it can be reduced along any dimension."""
    if depth == 0:
        return (rng.choice(["x", "y", "z", "a"]), rng.choice("xyz"))
    family, count = rng.choices([(UNARY, 1), (BINARY, 2), (TERNARY, 3), (REDUCTIONS, 1), (None, 1)], [6, 6, 3, 3, 1])[0]
    # Whether lerp towards infinity gives inf or NaN depends on its formula.
    name = rng.choice([key for key in family or ["all"] if not (has_special_values and key == "lerp")])
    return (
        name,
        *(generate_expression(rng, rng.randrange(depth // 2, depth), has_special_values) for _ in range(count)),
    )


def evaluate_tree(tree, samples, a, sum_over_all, perturb=lambda value: value):
    """Returns the tree's value for each sample, which is a dict of tensors."""
    name, *children = tree
    if name in ("x", "y", "z", "a"):
        return [perturb(sample[children[0]] * a) if name == "a" else sample[name] for sample in samples]
    arguments = [evaluate_tree(child, samples, a, sum_over_all, perturb) for child in children]
    if name == "all":
        total = perturb(
            sum_over_all([perturb(tensor.nan_to_num(0.0, 0.0, 0.0).clamp(-9, 9)) for tensor in arguments[0]])
        )
        return [perturb(tensor + total * 1e-4) for tensor in arguments[0]]
    results = [perturb(FUNCTIONS[name](*args)) for args in zip(*arguments, strict=True)]
    if name in REDUCTIONS and name.endswith("None"):
        return [perturb(result - sample["x"]) for result, sample in zip(results, samples, strict=True)]
    return results


def add_noise(value):
    """Adds a few ulp of noise. An element that it changes much is ill-conditioned, and is not compared."""
    return value * (1 + 1e-6 * (2 * torch.rand(value.shape) - 1))


def check_random_kernel(seed, device):
    rng, has_special_values = random.Random(seed), seed % 2
    trees = [generate_expression(rng, 4, has_special_values) for _ in range(3)]

    @mta.kernel
    def compute_outputs(x, y, z, first, second, third, *, a):
        for out, tree in zip((first, second, third), trees, strict=True):
            out.copy_(evaluate_tree(tree, [{"x": x, "y": y, "z": z}], a, lambda terms: mta.sum_over_all(terms[0]))[0])

    torch.manual_seed(seed)
    samples = [{name: torch.randn(shape) for name in "xyz"} for shape in SHAPES]
    for tensor in samples[2].values() if has_special_values else ():
        tensor.view(-1)[torch.randint(tensor.numel(), (5,))] = torch.tensor([0, 1, math.inf, -math.inf, math.nan])
    lists = [[sample[name].to(device) for sample in samples] for name in "xyz"]
    lists += [[torch.empty(shape, device=device) for shape in SHAPES] for _ in trees]
    mta.multi_tensor_applier(compute_outputs, None, lists, 0.7)

    def evaluate_eagerly(tree, *perturb):
        values = evaluate_tree(
            tree, samples, 0.7, lambda terms: sum(term.double().sum() for term in terms).float(), *perturb
        )
        return torch.cat([value.expand(shape).flatten() for value, shape in zip(values, SHAPES, strict=True)])

    stable_fractions = []
    for tree, outputs in zip(trees, lists[3:], strict=True):
        actual, expected = torch.cat([out.cpu().flatten() for out in outputs]), evaluate_eagerly(tree)
        perturbed = torch.stack([evaluate_eagerly(tree, add_noise) for _ in range(4)])
        spread = (perturbed - expected).abs().amax(0)
        is_stable = torch.isclose(perturbed, expected, rtol=1e-3, atol=1e-4, equal_nan=True).all(0)
        is_close = torch.isclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
        is_mismatch = is_stable & ~(is_close | ((actual - expected).abs() <= 10 * spread))
        assert not is_mismatch.any(), (
            seed,
            tree,
            actual[is_mismatch][:4],
            expected[is_mismatch][:4],
            int(is_mismatch.sum()),
        )
        stable_fractions.append(float(is_stable.float().mean()))
    return stable_fractions


def test_random_expressions_match_eager(every_backend):
    first_seed = 100 * [*mta.instruction_sets(), "cuda"].index(
        mta.instruction_set() if every_backend == "cpu" else "cuda"
    )
    seeds = range(first_seed, first_seed + (16 if every_backend == "cpu" else 6))
    stable_fractions = [fraction for seed in seeds for fraction in check_random_kernel(seed, every_backend)]
    assert sum(stable_fractions) > 0.9 * len(stable_fractions)


def run_elementwise(names, *inputs):
    """Runs up to 8 functions in one kernel. Each is a torch function's name and its argument count."""

    @mta.kernel
    def compute_outputs(x, y, z, a, b, c, d, e, f, g, h):
        for out, (name, count) in zip((a, b, c, d, e, f, g, h), names, strict=False):
            out.copy_(getattr(torch, name)(*(x, y, z)[:count]))

    outputs = [torch.empty_like(inputs[0]) for _ in range(8)]
    mta.multi_tensor_applier(compute_outputs, None, [[tensor] for tensor in (*(inputs * 3)[:3], *outputs)])
    return [out.cpu() for out in outputs[: len(names)]]


ARGUMENT_COUNTS = {
    **dict.fromkeys(("neg", "abs", "sqrt", "rsqrt", "exp", "log", "tanh", "sigmoid", "square", "reciprocal"), 1),
    **dict.fromkeys(("nan_to_num", "isnan", "isfinite", "logical_not", "zeros_like", "ones_like", "clone"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "atan2", "copysign", "maximum", "minimum", "clamp_min"), 2),
    **dict.fromkeys(("clamp_max", "lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or"), 2),
    **dict.fromkeys(("clamp", "addcdiv"), 3),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "log1p", "expm1", "sin", "cos", "isinf"), 1),
    **dict.fromkeys(("fmod", "remainder", "floor_divide", "logical_xor"), 2),
}


def test_each_function_on_special_values(every_backend):
    inputs = torch.tensor(list(itertools.product(SPECIAL_VALUES, repeat=3))).T.contiguous()
    names = list(ARGUMENT_COUNTS.items())
    assert ARGUMENT_COUNTS.keys() <= ELEMENTWISE.keys()
    for start in range(0, len(names), 8):
        results = run_elementwise(names[start : start + 8], *inputs.to(every_backend))
        for (name, count), actual in zip(names[start:], results, strict=False):
            # torch's vectorized fp32 fmod is NaN where the quotient overflows.
            operands = inputs[:count].double() if name in ("fmod", "remainder") else inputs[:count]
            expected = getattr(torch, name)(*operands).float()
            torch.testing.assert_close(actual, expected, rtol=2e-6, atol=1e-37, equal_nan=True, msg=name)


def apply_functions(x, y, z, names=ARGUMENT_COUNTS):
    return tuple(getattr(torch, name)(*(x, y, z)[: ARGUMENT_COUNTS[name]]) for name in names)


@pytest.mark.parametrize("names", [list(ARGUMENT_COUNTS)[:32], list(ARGUMENT_COUNTS)[32:]], ids=["first", "last"])
def test_each_function_on_special_scalars(names, device):
    @mta.kernel
    def compute_outputs(x, y, z):
        return apply_functions(x.amax(), y.amax(), z.amax(), names)

    inputs = torch.cartesian_prod(
        torch.tensor(SPECIAL_VALUES), torch.tensor(SPECIAL_VALUES), torch.tensor([0.5])
    ).T.contiguous()
    results = mta.multi_tensor_applier(compute_outputs, None, [list(tensor.to(device).split(1)) for tensor in inputs])
    for name, actual in zip(names, results, strict=True):
        (expected,) = apply_functions(*(inputs if name == "nan_to_num" else inputs.double()), [name])
        torch.testing.assert_close(actual.cpu(), expected.float(), rtol=2e-6, atol=1e-37, equal_nan=True, msg=name)


def test_nvrtc_compiles_every_operation():
    """The emulator builds the same source with the host compiler, which is more permissive than NVRTC."""
    compiler = pytest.importorskip("mta.backends.cuda.compiler")
    from mta.backends.cuda.codegen import generate_source

    @mta.kernel
    def compute_outputs(x, y, z, *, a, b):
        x += sum(apply_functions(x, y, z)) * sum(apply_functions(a, b, a))

    (body,) = compute_outputs.specialize().schedule.passes[0].bodies
    source = generate_source(body, "MTA_KERNEL(4088, run_loop<Body, format_fp32, format_fp32, format_fp32>)")
    assert compiler.compile_kernel(source, False, 90, 1)


def make_random_floats(count):
    """All bit patterns are equally likely, so these include subnormal numbers and NaN."""
    return torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32).view(torch.float32)


@pytest.mark.parametrize(
    ("name", "limit"), [("exp", 2), ("expm1", 4), ("log", 3), ("log1p", 4), ("tanh", 4), ("atan2", 4), ("pow", 4)]
)
def test_elementary_functions_against_fp64(name, limit, every_backend):
    if every_backend == "cuda":
        pytest.skip("CUDA uses its own math library")
    count, arity = 50_000, ARGUMENT_COUNTS[name]
    edges = torch.tensor(
        [*SPECIAL_VALUES, 1e-45, 1.2e-38, 3.4e38, -3.4e38, 88.7, 88.8, -103.0, 2.0**23 + 1, -(2.0**24)]
    )
    pairs = torch.cartesian_prod(edges, edges).T
    x = torch.cat(
        [pairs[0], make_random_floats(count), 30 * torch.randn(count), torch.randn(count), make_random_floats(count)]
    )
    y = torch.cat(
        [pairs[1], make_random_floats(count), torch.randn(count), torch.randint(-9, 9, (count,)), torch.randn(count)]
    )
    (actual,) = run_elementwise([(name, arity)], x, y)
    exact = getattr(torch, name)(*(x.double(), y.double())[:arity])
    is_finite, is_number = exact.float().isfinite(), ~exact.isnan()
    torch.testing.assert_close(actual[~is_finite], exact.float()[~is_finite], equal_nan=True)
    assert torch.equal(actual.signbit()[is_number], exact.signbit()[is_number])
    # A power multiplies the rounding error of its logarithm by the exponent, until the result leaves the range of fp32.
    for size in (1, 10, 100, math.inf) if name == "pow" else (math.inf,):
        selected = is_finite & ~(y.abs() > size)
        assert compute_ulp_error(actual[selected], exact[selected]) <= limit + (min(size, 256) if name == "pow" else 0)
