"""Fail unless vicl/ is exactly what the notebooks export, and each directory's contents page lists its notebooks.

nbdev never removes a module whose notebook was deleted, so this exports to an empty temporary directory.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_modules(root):
    return {str(p.relative_to(root)): p.read_text() for p in (root / "vicl").rglob("*.py") if p.name != "_modidx.py"}


with tempfile.TemporaryDirectory() as folder:
    shutil.copytree(ROOT / "nbs", Path(folder, "nbs"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    settings = {name: value for name, value in os.environ.items() if name != "IN_TEST"}
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=folder, env=settings, check=True)
    fresh, present = read_modules(Path(folder)), read_modules(ROOT)

if stale := sorted(name for name in fresh.keys() | present.keys() if fresh.get(name) != present.get(name)):
    sys.exit(
        "These differ from the notebooks. Run `make export`, and delete any that has no notebook:\n" + "\n".join(stale)
    )
print(f"{len(fresh)} modules match their notebooks.")

for contents in ROOT.glob("nbs/**/000_contents.ipynb"):
    others = [path.name for path in contents.parent.glob("*.ipynb") if path != contents]
    if unlisted := [name for name in others if f"({name})" not in contents.read_text()]:
        sys.exit(f"{contents.relative_to(ROOT)} does not list {', '.join(unlisted)}.")
