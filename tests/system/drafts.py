"""Makes the draft of a save look abandoned."""

import os
import sys


def age_on_windows(folder):
    """Only Windows leaves recent drafts alone. Elsewhere even a fresh one must be cleared up."""
    if sys.platform == "win32":
        for path in folder.iterdir():
            os.utime(path, (1e9, 1e9))
