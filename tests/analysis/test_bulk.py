import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepmeter.analysis.bulk import add_steps
from stepmeter.records.totals import Totals
from stepmeter.records.types import Step

COUNTS = ("samples", "units", "padded_units")
UNUSED = ("epoch", "scalars", "spans")
FIELDS = [name for name in Step.__struct_fields__ if name not in UNUSED]


def random_steps(seed, count, blank_share):
    """Every field is filled, so that one which only `add_step` comes to use fails the test."""
    random = np.random.default_rng(seed)

    def cell(name):
        if name != "step_ms" and random.random() < blank_share:
            return None
        if name in COUNTS:
            return int(random.integers(0, 5000))
        odd = [math.nan, math.inf, -math.inf, -1.5] if name == "loss" else [0.0, 900.0, 900.0]
        return float(random.choice(odd) if random.random() < 0.2 else random.lognormal(2, 2))

    cells = ({name: cell(name) for name in FIELDS} for _ in range(count))
    return [Step(**row | {"step": step, "epoch": 1}) for step, row in enumerate(cells, 1)]


def leaves(value):
    if isinstance(value, dict):
        value = [buckets(each) if key == "buckets" else each for key, each in value.items()]
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in leaves(each)]
    return [math.nan if value is None else float(value), float(value is None)]


def buckets(text):
    return sorted(pair.split(":") for pair in text.split())


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    seed=st.integers(0, 2**32),
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    blank_share=st.sampled_from([0, 0.3, 1]),
    resumes=st.booleans(),
)
def test_columns_give_the_totals_of_single_steps(seed, lengths, blank_share, resumes):
    steps = random_steps(seed, sum(lengths), blank_share)
    single, bulk = Totals(), Totals()
    for length in lengths:
        part, steps = steps[:length], steps[length:]
        for step in part:
            single.add_step(step)
        columns = {name: np.array([getattr(step, name) for step in part], float) for name in FIELDS}
        add_steps(bulk, columns, np.array([step.loss is not None for step in part]))
        expected = pytest.approx(leaves(single.state_dict()), rel=1e-12, nan_ok=True)
        assert leaves(bulk.state_dict()) == expected
        assert bulk.finite_loss == single.finite_loss
        for totals in (single, bulk):
            totals.seconds["checkpoint"] += 0.25
            if resumes:
                totals.pace.begin_attempt()
