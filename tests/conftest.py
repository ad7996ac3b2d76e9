import os
import sys
from functools import cache
from importlib.metadata import entry_points

import pytest

# With oneDNN on, TensorFlow's own rewrites change some results, so it cannot be the judge.
os.environ.update(ORT_DISABLE_TELEMETRY="1", TF_ENABLE_ONEDNN_OPTS="0", TF_CPP_MIN_LOG_LEVEL="3")
# Idle BLAS threads spin, on the core that the other pytest worker needs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def cache_entry_points():
    """Every `fuse` call reads the metadata of all installed packages, which takes longer than a small model."""
    find_entry_points = cache(lambda group, search_path: entry_points(group=group))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("scopefuse.registry.entry_points", lambda group: find_entry_points(group, tuple(sys.path)))
        yield


@pytest.fixture
def ignore_attention_costs(monkeypatch):
    """Guards are tested on split graph inputs, for which the cost model would keep the original nodes."""
    monkeypatch.setattr("scopefuse_nn.attention.lowering.require_no_slower", lambda *_: None)
