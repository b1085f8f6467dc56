"""The option that keeps an exponential moving average of the weights."""

from fused_optim.options.context import StepContext
from fused_optim.options.spec import OptionSpec
from fused_optim.state.spec import KINDS, StateSpec
from mta.tracing import Proxy

EMA = StateSpec("ema", KINDS["weight"], switch="ema_decay")


def compute_average(average: Proxy, weight: Proxy, decay: Proxy) -> Proxy:
    """In this form, an average that equals the weight stays exactly equal."""
    return (average + (1 - decay) * (weight - average)).where(decay != 0, weight)


def _update_average(context: StepContext) -> None:
    new_average = compute_average(context.load_state(EMA.name), context.new_weight, context.get_setting("ema_decay"))
    context.store_state(EMA.name, new_average, is_masked=False)  # It also approaches a weight that does not move.


EMA_DECAY = OptionSpec(
    "ema_decay", interval="[0, 1]", is_optional=True, defers_to_rule=True, state=(EMA,), after_update=_update_average
)
