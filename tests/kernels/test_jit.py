"""The compilation cache, and reproducibility across CPU targets."""

import platform
import shutil
from pathlib import Path

import pytest

import costheta as ct
from costheta.kernels import jit
from tests.support.subprocesses import run_python

SEARCH_SCRIPT = (
    "import costheta as ct; print(ct.__file__, ct.search([1, 0], [[0, 1], [3, 4]]).score)"
)
EXPECTED_SCORES = "[0.6 0. ]\n"

DIGEST_SCRIPT = """
import hashlib, numpy as np, costheta as ct
from costheta.kernels import int8_tile
rows = np.random.default_rng(0).standard_normal((4000, 77)) / np.arange(1, 78)
digest = hashlib.sha256(ct.cosine(rows, rows[0]).tobytes())
for matches in (ct.Index(rows).search(rows[:300]), ct.neighbors(rows.astype(np.float16))):
    digest.update(matches.right.tobytes() + matches.score.tobytes())
print(digest.hexdigest(), int8_tile.INSTRUCTION.name if int8_tile.IS_AVAILABLE else "BLAS")
"""


def copy_package(output_directory):
    """Copy the `costheta` package without its caches, and return the path of the copy."""
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(ct.__file__).parent, output_directory / "costheta", ignore=ignore)


def test_kernel_compiles_only_when_cache_is_missing_or_corrupt(tmp_path):
    def logs_compilation_notice():
        process = run_python(SEARCH_SCRIPT, NUMBA_CACHE_DIR=str(tmp_path))
        assert process.stdout.endswith(EXPECTED_SCORES)
        return "is compiling its kernels" in process.stderr

    assert logs_compilation_notice()
    assert not logs_compilation_notice()
    for cache_file in tmp_path.rglob("*.nb?"):
        cache_file.write_bytes(cache_file.read_bytes()[:60])
    assert logs_compilation_notice()
    assert not logs_compilation_notice()


def test_kernel_runs_without_writable_cache_directory(tmp_path):
    # A regular file at the path of each cache directory blocks its creation, even by root.
    package_directory = copy_package(tmp_path)
    blocking_file = package_directory / "kernels" / "__pycache__"
    blocking_file.touch()
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocking_file))
    process = run_python(SEARCH_SCRIPT, PYTHONPATH=str(tmp_path), **environment)
    assert process.stdout == f"{package_directory / '__init__.py'} {EXPECTED_SCORES}"
    assert not list(tmp_path.rglob("*.nbi"))


def test_kernel_recompiles_when_helper_in_another_file_changes(tmp_path):
    helper_path = copy_package(tmp_path) / "kernels" / "scores.py"
    assert run_python(SEARCH_SCRIPT, PYTHONPATH=str(tmp_path)).stdout.endswith(EXPECTED_SCORES)
    source = helper_path.read_text()
    helper_path.write_text(source.replace("rint(score * 1e12) / 1e12", "rint(score)"))
    assert run_python(SEARCH_SCRIPT, PYTHONPATH=str(tmp_path)).stdout.endswith("[1. 0.]\n")


@pytest.mark.skipif(
    platform.machine() != "x86_64" or "avx2" not in jit.CPU_FEATURES, reason="requires AVX2"
)
@pytest.mark.parametrize(
    ("cpu_name", "cpu_features", "expected_screen"),
    [("haswell", "+avx2,+fma,+f16c", "AVX2"), ("x86-64", "", "BLAS")],
)
def test_kernels_return_same_bits_on_cpu_with_fewer_features(
    cpu_name, cpu_features, expected_screen
):
    expected_digest = run_python(DIGEST_SCRIPT).stdout.split()[0]
    process = run_python(DIGEST_SCRIPT, NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES=cpu_features)
    assert process.stdout.split() == [expected_digest, expected_screen]
