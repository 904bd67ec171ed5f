"""Running code in a new interpreter."""

import os
import subprocess
import sys


def run_python(code, **environment):
    """Run `code` with extra `environment` variables, assert success, and return the process."""
    process = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    return process
