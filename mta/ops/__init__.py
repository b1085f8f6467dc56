"""Ops for `multi_tensor_applier`, with the names, argument order and overflow-buffer rules of apex's amp_C."""

from mta.ops.elementwise import (
    multi_tensor_axpby,
    multi_tensor_scale,
    multi_tensor_scale_tensor,
    update_scale_hysteresis,
)
from mta.ops.layerwise import (
    multi_tensor_lamb,
    multi_tensor_lamb_mp,
    multi_tensor_lamb_stage1_cuda,
    multi_tensor_lamb_stage2_cuda,
    multi_tensor_novograd,
)
from mta.ops.norms import (
    multi_tensor_l2norm,
    multi_tensor_l2norm_mp,
    multi_tensor_l2norm_scale,
    multi_tensor_unscale_l2norm,
)
from mta.ops.optimizers import (
    multi_tensor_adagrad,
    multi_tensor_adam,
    multi_tensor_adam_capturable,
    multi_tensor_adam_capturable_master,
    multi_tensor_adam_quantized,
    multi_tensor_lion,
    multi_tensor_lion_quantized,
    multi_tensor_sgd,
)
from mta.ops.quantized import multi_tensor_dequantize, multi_tensor_quantize

__all__ = [
    "multi_tensor_adagrad",
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_adam_capturable_master",
    "multi_tensor_adam_quantized",
    "multi_tensor_axpby",
    "multi_tensor_dequantize",
    "multi_tensor_l2norm",
    "multi_tensor_l2norm_mp",
    "multi_tensor_l2norm_scale",
    "multi_tensor_lamb",
    "multi_tensor_lamb_mp",
    "multi_tensor_lamb_stage1_cuda",
    "multi_tensor_lamb_stage2_cuda",
    "multi_tensor_lion",
    "multi_tensor_lion_quantized",
    "multi_tensor_novograd",
    "multi_tensor_quantize",
    "multi_tensor_scale",
    "multi_tensor_scale_tensor",
    "multi_tensor_sgd",
    "multi_tensor_unscale_l2norm",
    "update_scale_hysteresis",
]
