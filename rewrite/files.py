"""Write all of a file or nothing, and tell one version of this package's files from another."""

import contextlib
import functools
import hashlib
import os
import secrets
import shutil
from pathlib import Path


class AtomicWrite:
    """A hidden file beside the one that `target` leads to, which takes its place in one step.

    Call `create`, write to `path`, and `commit`. Call `close` whatever happens.
    """

    def __init__(self, target: Path) -> None:
        self.target = Path(os.path.realpath(target))
        self.path = self.target.parent / f".{self.target.name[:32]}.{secrets.token_hex(4)}.part"

    def create(self) -> None:
        # Until it gets the old file's mode, the draft must not be open to more readers.
        self.path.touch(0o600 if self.target.exists() else 0o666, exist_ok=False)

    def commit(self) -> None:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())
        if self.target.exists():
            shutil.copymode(self.target, self.path)
        self.path.replace(self.target)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


@functools.cache
def source_hash(*folders: str) -> str:
    """Stands for the code and rules in these folders of the package, or else in all of it."""
    # In a checkout `kernels` is a link, which `rglob` does not follow.
    roots = [Path(__file__).parent / folder for folder in folders or (".", "kernels")]
    kinds = "*.py", "*.rules", "*.lark"
    paths = {path for root in roots for kind in kinds for path in root.rglob(kind)}
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(paths)))).hexdigest()[:16]
