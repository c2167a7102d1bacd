import math

import pytest
import torch

from stepmeter.checkpoint.resume_check.samples import checksums


def by_definition(tensor):
    """Stored checkpoints hold these numbers, so they must not change."""
    per_dimension = 256 ** (1 / max(tensor.ndim, 1))
    picks = tuple(slice(None, None, math.ceil(n / per_dimension) or 1) for n in tensor.shape)
    values = (abs(v) if isinstance(v, complex) else v for v in tensor[picks].flatten().tolist())
    usable = (value for value in values if abs(value) < 1e30)
    return sum((2 * abs(value) + value) * place for place, value in enumerate(usable, 1))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_checksums_that_are_read_together_are_those_of_each_tensor(device):
    torch.manual_seed(0)
    base = torch.randn(70, 33, 5, device=device)
    tensors = [
        *(base, base[3:, :, 2].T, base[1, 2, 3], base[:0], base.flatten(), base > 0),
        *(base.bfloat16(), base.log(), torch.complex(base, base).conj(), torch.tensor(7)),
        torch.nn.Parameter(base),
    ]
    found = checksums([None, *tensors, base.to_sparse()])
    assert found == [None, *(pytest.approx(by_definition(each)) for each in tensors), None]
