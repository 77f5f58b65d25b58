import pytest
import torch

from protoprop.support import linear


@pytest.mark.parametrize("operator_works", [True, False])
def test_a_large_linear_layer_computes_the_same_without_torchs_private_operator(
    operator_works, monkeypatch
):
    def removed(*_):
        raise AttributeError("_linear_pointwise")

    monkeypatch.setattr(linear, "_has_onednn", linear._has_onednn.__wrapped__)
    if not operator_works:
        monkeypatch.setattr(linear, "onednn_linear", removed)
    layer, rows = linear.Linear(256, 256), torch.randn(128, 256)
    torch.testing.assert_close(layer(rows), rows @ layer.weight.T + layer.bias)
