"""Who may write to a folder in a bucket, which has no locks.

A writer creates the next of a series of numbered objects, with a write that the bucket refuses if
the object exists. So each number has one owner, and the highest number is the folder's writer.
"""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterable
from typing import Any

LOCK = ".turnax.lock"  # the start of each claim's name


@dataclasses.dataclass(frozen=True)
class Claim:
    fs: Any  # of fsspec
    series: str  # the object's name, but for its number
    number: int
    content: bytes = b""  # what the owner writes there, and then a random token

    @classmethod
    def latest(cls, fs: Any, series: str, keys: Iterable[str]) -> "Claim":
        """Returns the highest claim among these objects, or number 0 if there is none."""
        endings = (key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == series)
        number = max((int(ending) for ending in endings if ending.isdecimal()), default=0)
        return cls(fs, series, number).read()

    @property
    def key(self) -> str:
        return f"{self.series}.{self.number}"

    @property
    def identity(self) -> str:
        return self.content.decode().partition(" ")[0]

    def read(self) -> "Claim":
        """Returns this claim as the bucket has it, with no content if it is not there."""
        content = b""
        with contextlib.suppress(FileNotFoundError):
            content = self.fs.cat_file(self.key) if self.number else b""
        return dataclasses.replace(self, content=content)

    def successor(self) -> "Claim":
        return Claim(self.fs, self.series, self.number + 1).read()

    def succeed(self, identity: str) -> tuple["Claim", bool]:
        """Tries to make the next claim. Returns it, and whether it is this caller's."""
        content = f"{identity} {secrets.token_hex()}".encode()
        following = self.successor()
        if not following.content:
            with contextlib.suppress(FileExistsError):
                self.fs.pipe_file(following.key, content, mode="create")
            following = following.read()  # a write that was retried may have met itself
        return following, following.content == content

    def is_current(self) -> bool:
        return self.read() == self and not self.successor().content
