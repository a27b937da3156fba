import os
import subprocess
import sys

ADD = """
import numpy as np
from gpullm.backends import open_backend
from gpullm.graph import constant
from tests.comparing import compute
x = constant(np.ones((1, 3), np.float32))
print(compute(x + x, open_backend("cpu")))
"""


def add_in_new_process(cache):
    environment = os.environ | {"GPULLM_CACHE": str(cache)}
    result = subprocess.run([sys.executable, "-c", ADD], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout == "[[2. 2. 2.]]\n"
    return result.stderr


def test_a_damaged_cache_is_mended(tmp_path):
    add_in_new_process(tmp_path)
    (file,) = tmp_path.rglob("elementwise.*")
    file.write_bytes(file.read_bytes()[:-200])
    size = file.stat().st_size
    add_in_new_process(tmp_path)
    assert file.stat().st_size > size


def test_a_cache_that_cannot_be_written_is_warned_of(tmp_path):
    (tmp_path / "file").touch()
    assert "set GPULLM_CACHE" in add_in_new_process(tmp_path / "file")
