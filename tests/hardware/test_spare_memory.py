import pytest
import torch

from stepmeter.hardware import spare_memory
from stepmeter.hardware.memory import memory_breakdown
from stepmeter.hardware.spare_memory import spare_memory_of

GPU = torch.device("cuda", 0)


class Allocator:
    """Torch's statistics for a GPU of 1,000 bytes, with a loan's segment cached apart."""

    def __init__(self, monkeypatch):
        self.training = self.training_reserved = self.lent = self.segment = self.freed = 0
        self.others, self.fraction = 0, 1.0
        self.reset_peak_memory_stats()
        for name in vars(Allocator).keys() & vars(torch.cuda).keys():
            if not name.startswith("_"):
                monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(spare_memory, "_BY_DEVICE", {})

    def train(self, peak, fragmented=0):
        self.training = peak
        self.training_reserved = max(self.training_reserved, peak + fragmented)
        self._note_peak()
        self.training = 50

    def resize_(self, size):
        self.lent = size
        self.segment += size if size > self.segment else 0
        self._note_peak()

    def empty_cache(self):
        self.freed += self._now()[1] - self.training
        self.training_reserved, self.segment = self.training, 0

    def reset_peak_memory_stats(self, device=None):
        self.peak = self._now()

    def mem_get_info(self, device):
        return 1000 - self.others - self._now()[1], 1000

    def get_per_process_memory_fraction(self, device):
        return self.fraction

    def memory_stats_as_nested_dict(self, device):
        return {
            name: {"all": {"current": now, "peak": peak, "freed": self.freed}}
            for name, now, peak in zip(
                ("allocated_bytes", "reserved_bytes"), self._now(), self.peak, strict=True
            )
        }

    def memory_stats(self, device):
        stats = self.memory_stats_as_nested_dict(device).items()
        return {f"{name}.all.{key}": n for name, each in stats for key, n in each["all"].items()}

    def _now(self):
        return self.training + self.lent, self.training_reserved + self.segment

    def _note_peak(self):
        self.peak = tuple(map(max, self.peak, self._now()))


@pytest.fixture
def allocator(monkeypatch):
    return Allocator(monkeypatch)


@pytest.mark.parametrize(
    ("peak", "fragmented", "others", "fraction", "room"),
    [
        (300, 0, 0, 1.0, 300),
        (300, 200, 0, 1.0, 200),
        (300, 0, 400, 1.0, 100),
        (300, 0, 0, 0.5, 50),
        (920, 0, 0, 1.0, 0),
    ],
)
def test_half_is_lent_of_what_nothing_has_needed(
    peak, fragmented, others, fraction, room, allocator
):
    allocator.others, allocator.fraction = others, fraction
    allocator.train(peak, fragmented)
    allocator.empty_cache()
    assert spare_memory_of(GPU).room_bytes() == room


@pytest.mark.parametrize("empties_cache", [False, True])
def test_loans_change_neither_the_peak_nor_the_room(empties_cache, allocator):
    allocator.train(400, 20)
    spare = spare_memory_of(GPU)
    for _ in range(3):
        assert spare.room_bytes() == 240
        spare.lend(allocator, 240)
        allocator.train(300)
        assert spare.peak() == (400, 420)
        spare.take_back(allocator)
        allocator.train(300)
        if empties_cache:
            allocator.empty_cache()
    breakdown = memory_breakdown(torch.nn.Identity(), [], GPU)
    assert (breakdown.peak_bytes, breakdown.reserve_bytes, breakdown.free_bytes) == (400, 20, 580)
    assert allocator.peak[0] == 300


@pytest.mark.parametrize("when", ["during", "after", "after the cache was emptied"])
def test_trainings_growth_is_not_hidden_by_a_loan(when, allocator):
    allocator.train(300)
    spare = spare_memory_of(GPU)
    spare.lend(allocator, 300)
    allocator.train(*((400, 40) if when == "during" else (300, 0)))
    spare.take_back(allocator)
    if "emptied" in when:
        allocator.empty_cache()
    allocator.train(*((300, 0) if when == "during" else (400, 40)))
    assert (spare.peak(), spare.room_bytes()) == ((400, 440), 230)
