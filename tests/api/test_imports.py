"""Each job imports only the slow libraries that it needs."""

import subprocess
import sys

import pytest

from tests.support.paths import REPOSITORY_ROOT

SLOW_LIBRARIES = {"numba", "polars", "pyarrow", "PIL", "fastexcel", "xlsxwriter", "filelock"}


@pytest.mark.skipif(sys.version_info < (3, 15), reason="requires lazy imports")
@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("ct.search([1, 0], [[1, 0]]); ct.cosine([1], [2])", {"numba"}),
        ("ct.calibrate('examples/checked.csv', 'label')", {"polars"}),
        ("ct.Collection('examples/catalogue.csv').search('boots')", {"numba", "polars"}),
        ("ct.dedupe('examples/customers.csv')", {"numba", "polars"}),
    ],
)
def test_job_imports_only_required_libraries(statement, expected):
    code = f"import sys, costheta as ct; {statement}; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY_ROOT, text=True)
    assert SLOW_LIBRARIES.intersection(output.split()) == expected
