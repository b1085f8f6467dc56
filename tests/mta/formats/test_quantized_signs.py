"""The quantized ops never decode a positive moment's codes as signed."""

import pytest
import torch

from mta import multi_tensor_applier as apply
from mta import ops, quantized_zeros
from tests.support.assertions import assert_close


@pytest.mark.parametrize("name", ["int8", "fp8_e4m3", "fp8_e5m2", "fp16"])
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("passes_sign", [False, True])
def test_sign_is_inferred_from_the_dtypes(name, positive, passes_sign):
    values, out = (torch.rand(300) + 1) * (1 if positive else -1), torch.empty(300)
    codes, scales = quantized_zeros(values, name, positive=positive)
    apply(ops.multi_tensor_quantize, None, [[values], [codes], [scales]], *[positive] * passes_sign)
    apply(ops.multi_tensor_dequantize, None, [[codes], [scales], [out]])
    assert_close([out], [values], rtol=0.125)


def test_dynamic8_requires_the_positive_argument():
    values = torch.ones(300)
    codes, scales = quantized_zeros(values, "dynamic8", positive=True)
    with pytest.raises(TypeError, match=r"tensor_lists\[1\]\[0\] is dynamic8.*positive=True"):
        apply(ops.multi_tensor_quantize, None, [[values], [codes], [scales]])
    with pytest.raises(TypeError, match=r"tensor_lists\[0\]\[0\] is dynamic8.*positive=True"):
        apply(ops.multi_tensor_dequantize, None, [[codes], [scales], [values]])
    assert values.eq(1).all() and not codes.any()


def test_int8_sign_mismatch_raises():
    g, p = [torch.ones(300)], [torch.ones(300)]
    (m, m_scales), (other, other_scales), (v, v_scales) = (
        ([tensor] for tensor in quantized_zeros(p[0], positive=positive)) for positive in (False, False, True)
    )
    adam, lion = (1e-3, 0.9, 0.999, 1e-8, 1, 1, 1, 0), (1e-3, 0.9, 0.99, 1, 0)
    for op, lists, arguments, message in (
        (ops.multi_tensor_dequantize, [v, v_scales, p], [False], "positive int8 moment"),
        (ops.multi_tensor_quantize, [g, m, m_scales], [True], "signed int8 moment"),
        (ops.multi_tensor_adam_quantized, [g, p, m, other, m_scales, other_scales], adam, r"\[3\]\[0\] is a signed"),
        (ops.multi_tensor_lion_quantized, [g, p, v, v_scales], lion, r"\[2\]\[0\] is a positive"),
    ):
        with pytest.raises(TypeError, match=message):
            apply(op, None, lists, *arguments)
