from hypothesis import given
from hypothesis import strategies as st

from stepmeter.checkpoint.retention import Retention, Saved, including


@given(
    st.lists(st.none() | st.integers(0, 5), min_size=1, max_size=15),
    st.builds(
        Retention,
        st.none() | st.integers(1, 3),
        st.integers(1, 3),
        st.sampled_from(["min", "max"]),
        st.none() | st.integers(2, 5),
    ),
)
def test_pruning_after_each_save_keeps_the_union_of_the_rules(scores, rule):
    kept = []
    for step, score in enumerate(scores, 1):
        kept = rule.kept(including(kept, Saved(step, score)))

    steps = range(1, len(scores) + 1)
    scored = [step for step in steps if scores[step - 1] is not None]
    scored.sort(key=lambda step: scores[step - 1], reverse=rule.mode == "max")
    last = steps if rule.last is None else steps[-rule.last :]
    milestones = steps[rule.every_steps - 1 :: rule.every_steps] if rule.every_steps else ()
    assert [each.step for each in kept] == sorted({*last, *scored[: rule.best], *milestones})
