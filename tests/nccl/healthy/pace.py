"""The pace of the jobs in this folder: ten seconds of steps, and then seven in which every rank is idle.

Each part outlasts `--warn-after 5`, so progress that goes unseen draws a warning, and so does a finished call that is
taken as pending. `BUSY_S` and `PAUSE_S` in the environment set other lengths.
"""

import os
import time

STEP_S = 0.5
STEPS = round(float(os.environ.get("BUSY_S", 10)) / STEP_S)


def load_batch():
    time.sleep(STEP_S)


def write_checkpoint():
    time.sleep(float(os.environ.get("PAUSE_S", 7)))
