import random
from functools import cache

import pytest
import torch

from stepmeter.hardware import spare_memory
from stepmeter.hardware.memory import memory_breakdown
from stepmeter.hardware.spare_memory import follow_peaks, spare_memory_of

GPU = torch.device("cuda", 0)


class Allocator:
    """Torch's statistics for a GPU of 1,000 bytes, with a loan's segment cached apart."""

    def __init__(self, monkeypatch):
        self.training = self.training_reserved = self.lent = self.segment = self.freed = 0
        self.others, self.fraction = 0, 1.0
        self.reset()
        for name in ("mem_get_info", "get_per_process_memory_fraction"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name), raising=False)
        # Torch's own Python functions run on top of these.
        monkeypatch.setattr(torch.cuda.memory, "is_initialized", lambda: True)
        monkeypatch.setattr(torch._C, "_cuda_hostMemoryStats", dict, raising=False)
        for name in ("_cuda_memoryStats", "_accelerator_getDeviceStats"):
            monkeypatch.setattr(torch._C, name, self.stats, raising=False)
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            monkeypatch.setattr(torch._C, name, self.reset, raising=False)
        monkeypatch.setattr(spare_memory, "_BY_INDEX", {})
        monkeypatch.setattr(spare_memory, "_originals", cache(spare_memory._originals.__wrapped__))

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

    def reset(self, index=0):
        self.peak = self._now()

    def mem_get_info(self, device):
        return 1000 - self.others - self._now()[1], 1000

    def get_per_process_memory_fraction(self, device):
        return self.fraction

    def stats(self, index):
        return {
            name: {"all": {"current": now, "peak": peak, "freed": self.freed}}
            for name, now, peak in zip(
                ("allocated_bytes", "reserved_bytes"), self._now(), self.peak, strict=True
            )
        }

    def _now(self):
        return self.training + self.lent, self.training_reserved + self.segment

    def _note_peak(self):
        self.peak = tuple(map(max, self.peak, self._now()))


def peaks():
    return torch.cuda.max_memory_allocated(GPU), torch.cuda.max_memory_reserved(GPU)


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
        assert peaks() == (400, 420)
        spare.take_back(allocator)
        allocator.train(300)
        if empties_cache:
            allocator.empty_cache()
    breakdown = memory_breakdown(torch.nn.Identity(), [], GPU)
    assert (breakdown.peak_bytes, breakdown.reserve_bytes, breakdown.free_bytes) == (400, 20, 580)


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
    assert (peaks(), spare.room_bytes()) == ((400, 440), 230)


@pytest.mark.parametrize("seed", range(20))
def test_a_script_reads_the_peaks_of_a_run_without_loans(seed, monkeypatch):
    def readings(lends):
        allocator, rng, found = Allocator(monkeypatch), random.Random(seed), []
        follow_peaks([GPU] * lends)
        for _ in range(40):
            action = rng.choice(["train", "train", "loan", "loan", "reset", "read"])
            if action == "train":
                allocator.train(rng.randint(50, 400), rng.randint(0, 50))
            elif action == "reset":
                torch.cuda.reset_peak_memory_stats(GPU)
            elif action == "read":
                found.append(peaks())
            elif lends and allocator.lent:
                spare_memory_of(GPU).take_back(allocator)
            elif lends:
                spare_memory_of(GPU).lend(allocator, 200)
        return [*found, peaks()]

    assert readings(lends=True) == readings(lends=False)


def test_a_script_that_resets_the_peak_hides_no_need_for_memory(allocator):
    follow_peaks([GPU])
    allocator.train(920)
    allocator.empty_cache()
    torch.cuda.reset_peak_memory_stats(GPU)
    assert (peaks(), spare_memory_of(GPU).room_bytes()) == ((50, 50), 0)
    # The next run may be a smaller one.
    follow_peaks([GPU])
    assert spare_memory_of(GPU).room_bytes() == 425
