"""Packs the harness into build/gpu-pack, for a machine with no network. There, run `bash run [HARNESS ARGUMENTS]`.

That machine needs Linux on x86-64, with torch, numpy, psutil, rich and typer. It needs neither pip nor pytest.
"""

import argparse
import shutil
import subprocess
import sys

from tests.support import jobs

PACK = jobs.ROOT / "build" / "gpu-pack"
FOLDERS = ["hangdoctor", "tests/gpu", "fixtures/jobs", "fixtures/healthy"]
FILES = ["tests/support/jobs.py", "tests/support/fork_ranks.py"]
PLATFORMS = ["manylinux_2_28_x86_64", "manylinux2014_x86_64", "manylinux1_x86_64"]
RUN = """\
#!/usr/bin/env bash
# Runs the GPU harness with $PYTHON, by default python3, and installs nothing. Arguments go to the harness.
set -euo pipefail
pack=$(dirname "$(readlink -f "$0")")
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
shopt -s nullglob
for wheel in "$pack"/wheels/*.whl; do "${PYTHON:-python3}" -m zipfile -e "$wheel" "$site"; done
for program in "$site"/*.data/scripts/*; do install -D "$program" "$site/bin/${program##*/}"; done
export PATH="$PATH:$site/bin" PYTHONPATH="$pack:$site${PYTHONPATH:+:$PYTHONPATH}"
"${PYTHON:-python3}" -m tests.gpu.harness "$@"
"""


def copy_sources(pack):
    for folder in FOLDERS:
        shutil.copytree(jobs.ROOT / folder, pack / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in FILES:
        (pack / file).parent.mkdir(exist_ok=True)
        shutil.copy(jobs.ROOT / file, pack / file)
    (pack / "tests" / "__init__.py").touch()  # or a package `tests` that some wheel has installed there would win
    (pack / "run").write_text(RUN)
    (pack / "run").chmod(0o755)


def download_wheels(pack, python, packages):
    target = ["--python-version", python, "--implementation", "cp", *(f"--platform={each}" for each in PLATFORMS)]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", pack / "wheels"]
    if subprocess.run([sys.executable, "-m", "pip", "download", *options, *target, *packages]).returncode:
        sys.exit(f"pip could not download {', '.join(packages)} for Python {python}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.pack", description=__doc__)
    parser.add_argument("--python", default="3.12", metavar="X.Y", help="that machine's Python; by default 3.12")
    parser.add_argument("more", nargs="*", metavar="PACKAGE", help="what it lacks besides those packed anyway")
    given = parser.parse_args()
    shutil.rmtree(PACK, ignore_errors=True)
    has_zstd = int(given.python.split(".")[1]) >= 14
    packages = ["py-spy", "msgspec", "nvidia-ml-py", *([] if has_zstd else ["backports.zstd"])]
    download_wheels(PACK, given.python, [*packages, *given.more])
    copy_sources(PACK)
    size = sum(path.stat().st_size for path in PACK.rglob("*") if path.is_file())
    print(f"{PACK} holds {size / 2**20:.1f} MiB. Copy it over, and run `bash gpu-pack/run`")


if __name__ == "__main__":
    main()
