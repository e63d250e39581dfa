"""The environments of the matrix, and how each is made. Only those that run pytest get hangdoctor installed."""

import subprocess
import sys

CONDA = {
    "torch-1.13": ["python=3.9", "pytorch-cpu=1.13", "numpy<2"],
    "torch-2.4": ["python=3.11", "pytorch-cpu=2.4", "numpy"],
    **{f"python-{release}": [f"python={release}", "pytorch-cpu", "numpy"] for release in ("3.12", "3.13", "3.14")},
}
FRAMEWORKS = """
    torch==2.13.0 numpy tensorboard lightning==2.6.6 torchmetrics==1.9.0 megatron-core==0.16.1 accelerate==1.16.0
    transformers==5.27.1 deepspeed==0.20.3 ninja fabric click psutil tqdm packaging PyYAML
""".split()
GPUSIM = {"gpusim-2.8": "2.8.0", "gpusim-2.11": "2.11.0", "gpusim-2.16": "2.16.0"}
REHEARSED = {f"rehearse-{release[:-2]}": release for release in ("2.9.1", "2.11.0", "2.15.0", "2.16.0")}
UV_INSTALL = ["uv", "pip", "install", "--compile-bytecode"]
INSTALLS = {  # the arguments of `python -m`, in order
    **{
        name: [["pip", "install", "uv"], [*UV_INSTALL, f"torch=={release}", "numpy"]]
        for name, release in {"torch-2.16": "2.16.0", **GPUSIM, **REHEARSED}.items()
    },
    "suite-2.13": [["pip", "install", "uv", "torch==2.13.0", "numpy"]],
    "suite-2.14": [["pip", "install", "uv", "torch==2.14.1", "numpy"]],
    "frameworks": [
        ["pip", "install", "torch==2.13.0"],
        ["pip", "install", *FRAMEWORKS],
        ["pip", "install", "--no-deps", "colossalai==0.5.0"],  # its own requirements hold torch back
    ],
}


def provide(folder, name):
    """The environment's `bin` folder. A finished one is used as it is, and an unfinished one is completed."""
    place = folder / name
    finished = place / "finished"
    if not finished.exists():
        if name in CONDA:
            subprocess.run(["micromamba", "create", "-y", "-p", place, "-c", "conda-forge", *CONDA[name]], check=True)
        else:
            subprocess.run([sys.executable, "-m", "venv", place], check=True)
            for words in INSTALLS[name]:
                subprocess.run([place / "bin" / "python", "-m", *words], check=True)
        finished.touch()
    return place.resolve() / "bin"
