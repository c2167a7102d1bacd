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


def test_only_the_newest_checkpoint_says_which_a_rollback_needs():
    saved = [
        Saved(1),
        Saved(2),
        Saved(3, best_only=True),
        Saved(4),
        Saved(5, holds_from=1, holds_to=5),
    ]
    newest = Saved(6, holds_from=2, holds_to=4)
    assert [each.step for each in Retention(1).kept([*saved, newest])] == [2, 4, 6]
    assert Retention(1).kept([*saved, newest, Saved(7)]) == [Saved(7)]
