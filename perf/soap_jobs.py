"""SOAP against other implementations. Each timed call is one period of steps, so it includes one refresh."""

from collections.abc import Iterator

from fused_optim import FusedSOAP
from perf.checks import TOLERANCE_8_BIT, Expected
from perf.inputs import Input, get_gradients
from perf.job import Job, OptimizerFactory, Setup, create_checked_parameters
from perf.peers import create_peer_factory
from perf.timing import Candidate
from tests.support import soap_reference

# The peers differ in where they apply weight decay, and heavyball corrects the bias of its factors.
SOAP = Expected(soap_reference.SOAP, TOLERANCE_8_BIT)
PERIOD = 10
# The first factor of a rectangular matrix is singular, so its basis depends on rounding and cannot be checked.
_CHECKED_INPUT = Input(2 * [(32, 32)])


def _create_period_setup(factory: OptimizerFactory) -> Setup:
    def setup(case: Input, device: str) -> Candidate:
        create_checked_parameters(factory, SOAP, _CHECKED_INPUT, device)
        params = case.create_parameters(device)
        optimizer = factory(case.create_groups(params))
        optimizer.step()  # The first step only computes the bases.

        def run_period() -> None:
            for _ in range(PERIOD):
                optimizer.step()

        return Candidate(run_period, lambda: case.randomize(get_gradients(params), case.gradient_scale))

    return setup


def create_soap_jobs() -> Iterator[Job]:
    peers = {
        "heavyball": create_peer_factory(
            "heavyball.SOAP",
            betas=(0.95, 0.95),
            precondition_frequency=PERIOD,
            max_precond_dim=10000,
            merge_dims=False,
            consume_grad=False,
        ),
        "pytorch_optimizer": create_peer_factory("pytorch_optimizer.SOAP"),
    }
    setups = {name: _create_period_setup(factory) for name, factory in peers.items()}
    yield Job(f"SOAP, {PERIOD} steps", _create_period_setup(FusedSOAP), setups, inputs=("gpt2_layer", "small_matrices"))
