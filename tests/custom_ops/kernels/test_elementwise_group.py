"""Independent elementwise operators in one launch."""

import numpy as np
import pytest

from onnxopt.custom_ops.lowering.tiling.schedules import by_rule
from tests import attention_layers
from tests.builders import GraphBuilder
from tests.custom_ops.harness import assert_identical, lowered, stock


@pytest.mark.parametrize(
    ("past", "declared"),
    [
        pytest.param(3, 3, id="one block for each part"),
        pytest.param(300, "past", id="many blocks"),
        pytest.param(0, "past", id="parts with no blocks"),
    ],
)
def test_caches_are_extended_in_one_launch(executor, past, declared):
    b, presents = GraphBuilder(), []
    for dtype in (np.float32, np.uint8, np.float32):
        cache = b.input(dtype, (2, past, 24), declared=(2, declared, 24))
        presents.append(b.Concat(cache, b.input(dtype, (2, 1, 24)), axis=1))
    model = b.model(*presents, attention_layers.anchor(b))
    assert_identical(executor.run(model, b.feeds, form=by_rule), stock(model, b.feeds))
    assert sorted(executor.kernel_names) == ["conv", "elementwise_group"]
    (step,) = (step for step in lowered(model).plan.steps if step.kind == "6 elementwise")
    assert len(step.nodes) == 3
