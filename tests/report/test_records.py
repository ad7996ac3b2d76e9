import math

import numpy as np
import pytest

import scopefuse
from scopefuse import Report, ScopefuseError
from scopefuse.testing import build, name_scope


@pytest.fixture
def fused():
    rule = {"id": "Op", "match_kind": "scope", "instances": ["é/"], "custom_attributes": {"limit": math.inf}}
    return scopefuse.fuse(build(name_scope("é")(np.tanh), x=(2,)), rules=rule)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_report_loads_back(fused, encoding, tmp_path):
    fused.save_report(path := tmp_path / "report.json")
    path.write_text(path.read_text("utf-8"), encoding)
    assert Report.load(path) == fused.report and fused.report.results[0].attrs == {"limit": math.inf}


@pytest.mark.parametrize(
    ("text", "message_pattern"), [("{", "not valid JSON"), ('{"version": 2}', "version"), (None, "cannot read")]
)
def test_other_files_get_a_clear_error(text, message_pattern, tmp_path):
    if text:
        (tmp_path / "report.json").write_text(text)
    with pytest.raises(ScopefuseError, match=message_pattern):
        Report.load(tmp_path / "report.json")
