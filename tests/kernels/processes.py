import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*args, **settings):
    """Run Python in the repository with exactly these kernel settings, and return its output."""
    ours = ("TRITON_INTERPRET", "REWRITE_KERNELS")
    env = {name: value for name, value in os.environ.items() if name not in ours} | settings
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
