"""Stands in for the ziglang package under Wine, which cannot run zig.exe.

It hands its arguments to the Linux build of the same Zig, which ``ZIG`` names.
"""

import _winapi
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def on_linux(argument):
    return str(argument).removeprefix("Z:").replace("\\", "/")


# Wine starts a Linux program but gives no handle to wait on, so the outcome comes back in files.
SCRIPT = '"$@" > "$0/log" 2>&1; echo $? > "$0/draft"; mv "$0/draft" "$0/status"'
with tempfile.TemporaryDirectory() as folder:
    arguments = map(on_linux, [folder, os.environ["ZIG"], *sys.argv[1:]])
    command = subprocess.list2cmdline(["/bin/sh", "-c", SCRIPT, *arguments])
    _winapi.CreateProcess(None, command, None, None, False, 0, None, None, subprocess.STARTUPINFO())
    while not (status := Path(folder, "status")).exists():
        time.sleep(0.2)
    sys.stderr.buffer.write(Path(folder, "log").read_bytes())
    sys.exit(int(status.read_bytes()))
