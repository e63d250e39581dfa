"""Makes a tree like /sys/class/infiniband."""


def set_port(root, adapter, state, times_down=None, device="uverbs0"):
    (root / adapter / "device" / "infiniband_verbs" / device).mkdir(parents=True, exist_ok=True)
    folder = root / adapter / "ports" / "1"
    (folder / "counters").mkdir(parents=True, exist_ok=True)
    (folder / "state").write_text(f"{state}\n")
    if times_down is not None:
        (folder / "counters" / "link_downed").write_text(f"{times_down}\n")
