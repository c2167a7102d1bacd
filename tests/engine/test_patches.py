import copy
import json
import pickle

import pytest

from stepmeter.engine.patches import Patches, UnsupportedTrainerError, require


@pytest.mark.parametrize(
    ("owner", "named"),
    [(json.JSONDecoder(), "JSONDecoder"), (json.JSONDecoder, "JSONDecoder"), (json, "json")],
)
def test_a_missing_name_is_told_with_its_owner_and_package(owner, named):
    with pytest.raises(UnsupportedTrainerError, match=f"{named}._gone, .* version of json does"):
        require(owner, "_gone")


class Owner:
    def __init__(self):
        self.limit = 3

    def double(self, number):
        return 2 * number


@pytest.mark.parametrize(
    "make", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_holds_no_patch_whichever_are_still_in_place(make):
    owner, first, second = Owner(), Patches(), Patches()
    first.set(owner, "limit", None)
    for _ in range(2):
        second.wrap(owner, "double", lambda original, number: original(number) + 1)
    for patches, doubled in ((first, 4), (second, 4)):
        assert (vars(make(owner)), owner.double(1)) == ({"limit": 3}, doubled)
        patches.undo()
    assert vars(owner) == {"limit": 3}


def test_a_wrapper_that_someone_else_holds_is_copied_as_its_original():
    owner = Owner()
    Patches().wrap(owner, "double", lambda original, number: 0)
    owner.held = [owner.double]
    assert copy.deepcopy(owner).held[0](2) == pickle.loads(pickle.dumps(owner)).held[0](2) == 4
