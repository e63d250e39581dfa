# `rehearse` appends this to its copy of the probe's sitecustomize, which any Python may run.


def _start_stand_in():
    # type: () -> None
    import os
    import sys

    name, folder = "_hangdoctor_standin", os.path.dirname(os.path.abspath(__file__))
    if sys.version_info[:2] >= (3, 10) and name not in sys.modules:
        package = sys.modules[name] = type(sys)(name)
        package.__path__ = [os.path.join(folder, "modules", "standin")]
        __import__(name + ".boot", fromlist=["start"]).start(folder)


if __name__ == "sitecustomize":  # the pytest plugin makes this call itself
    _start_stand_in()
