import pytest

from support.mirrors import Bucket


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr("stepmeter.checkpoint.mirror.uploader.RETRY_SECONDS", 0.01)
    bucket = Bucket(tmp_path / "bucket", monkeypatch)
    yield bucket
    bucket.open.set()
