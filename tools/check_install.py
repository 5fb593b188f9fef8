"""Installs Circlet into a clean venv outside the checkout, and uses it there.

Usage: python tools/check_install.py PYTHON SOURCE...
A source is a wheel, an sdist, or a URL such as git+file:///path/to/checkout.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

LARGEST_CORE_BYTES = 100_000_000
INSTALLER_PACKAGES = ("pip", "setuptools", "pkg_resources", "_distutils_hack")
SHIPPED = ("circlet/py.typed", "circlet/demo/CREDITS.md", "circlet-*/licenses/LICENSE")
FINETUNE = """
import circlet

result = circlet.finetune("demo/deployed.tflite", "demo/turned.npz")
circlet.save(result.model, "tuned.tflite")
before, after = result.before["accuracy"], result.after["accuracy"]
assert result.improved and before < 0.5 and after > 0.9, (before, after)
"""


def run(folder: Path, *command: object, status: int = 0) -> str:
    words = list(map(str, command))
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode != status:
        sys.exit(f"{' '.join(words)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout + result.stderr


def installed_bytes(packages: Path) -> tuple[int, int]:
    """Of the files that the packages ship, and of the bytecode that pip makes of them."""
    ours = [path for path in packages.iterdir() if not path.name.startswith(INSTALLER_PACKAGES)]
    files = [file for path in ours for file in (path, *path.rglob("*")) if file.is_file()]
    bytecode = sum(file.stat().st_size for file in files if file.suffix == ".pyc")
    return sum(file.stat().st_size for file in files) - bytecode, bytecode


def check(python: str, source: str, folder: Path) -> None:
    run(folder, python, "-m", "venv", "venv")
    run(folder, "venv/bin/pip", "install", "--no-cache-dir", source)
    (packages,) = {path.resolve() for path in folder.glob("venv/lib/python3.*/site-packages")}
    size, bytecode = installed_bytes(packages)
    if size >= LARGEST_CORE_BYTES:
        sys.exit(f"the core install takes {size:,} bytes")
    if missing := [pattern for pattern in SHIPPED if not any(packages.glob(pattern))]:
        sys.exit(f"{source} lacks {', '.join(missing)}")

    circlet = folder / "venv/bin/circlet"
    run(folder, circlet, "demo", "-o", "demo")
    run(folder, "venv/bin/python", "-c", FINETUNE)
    model = folder / "tuned.tflite"
    run(folder, circlet, "export-c", model, "-o", "c", "--target=generic", "--trainable=last:1")
    if "epoch 1: loss" not in run(folder, "make", "-C", "c", "run", "EPOCHS=1"):
        sys.exit("the exported example did not train")
    if "circlet[onnx]" not in run(folder, circlet, "convert", model, "-o", "a.onnx", status=1):
        sys.exit("a missing extra is not named")
    sizes = f"{size / 1e6:.0f} MB, or {(size + bytecode) / 1e6:.0f} MB with bytecode"
    print(f"{packages.parent.name}, {Path(source).name}: works, in {sizes}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for given in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as temporary:
            check(
                sys.argv[1],
                given if "://" in given else str(Path(given).resolve()),
                Path(temporary),
            )
