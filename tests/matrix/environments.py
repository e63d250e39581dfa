"""The environments of the matrix, and how each is made. None of them has hangdoctor installed."""

import subprocess
import sys

FRAMEWORKS = ["torch==2.13.0", "numpy", "lightning==2.6.6", "tensorboard", "megatron-core==0.16.1"]
CONDA = {
    "torch-1.13": ["python=3.9", "pytorch-cpu=1.13", "numpy<2"],
    "torch-2.4": ["python=3.11", "pytorch-cpu=2.4", "numpy"],
}
PIP = {
    "torch-2.16": [["torch==2.16.0", "numpy"]],
    "frameworks": [["torch==2.13.0"], FRAMEWORKS],
}


def provide(folder, name):
    """The environment's `bin` folder. One that is already there is used as it is."""
    place = folder / name
    if not (place / "bin" / "python").exists():
        if name in CONDA:
            subprocess.run(["micromamba", "create", "-y", "-p", place, "-c", "conda-forge", *CONDA[name]], check=True)
        else:
            subprocess.run([sys.executable, "-m", "venv", place], check=True)
            for words in PIP[name]:
                subprocess.run([place / "bin" / "python", "-m", "pip", "install", *words], check=True)
    return place.resolve() / "bin"
