"""The package as users get it, and the cache that it leaves on their disk."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from vdc_compiler.runtime import disk_cache

ROOT = Path(__file__).parent.parent

USER = """
import sys, torch
model, x = torch.nn.Linear(16, 8), torch.ones(1, 16)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="vdcores", options={"dump": "dump"})(x), model(x))
print(sys.modules["vdc_compiler"].__file__)
"""


def test_a_wheel_brings_the_backend_and_its_templates(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "vdc_compiler", source / "vdc_compiler")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", USER], cwd=tmp_path, env=environment, text=True)
    assert Path(printed.strip()).is_relative_to(site) and list(tmp_path.glob("dump/*/4-kernel.cu"))


def test_a_damaged_or_foreign_cache_entry_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("VDC_CACHE_DIR", str(tmp_path))
    disk_cache.write("key", b"kernel")
    assert (disk_cache.read("key"), disk_cache.read("other")) == (b"kernel", None)
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "_VERSION", b"another")
        assert disk_cache.read("key") is None
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert disk_cache.read("key") is None


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VDC_CACHE_DIR", str(tmp_path / "file"))
    disk_cache.write("key", b"kernel")
    assert "VDC_CACHE_DIR" in caplog.text
