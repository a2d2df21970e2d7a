"""Reading and writing the text files that users name."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.errors import ArgumentError


def read_text(path: Path, what: str, most_bytes: int) -> str:
    """Read a UTF-8 file of at most `most_bytes`, and drop all byte order marks (concatenated files have several)."""
    try:
        with path.open(encoding="utf-8") as file:
            text = "" if (size := os.fstat(file.fileno()).st_size) > most_bytes else file.read(most_bytes + 1)
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"{path}: expected UTF-8 text, so save it as CSV UTF-8") from None
    if max(size, len(text)) > most_bytes:
        raise ArgumentError(f"{path}: {what} may have at most {most_bytes >> 20} MiB")
    return text.replace("\ufeff", "")


def read_json(path: Path, what: str, most_bytes: int) -> Any:
    text = read_text(path, what, most_bytes)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path}: expected JSON: {error}") from None


def write_text(path: Path, text: str) -> None:
    try:
        replace_file(path, [text.encode(errors="replace")])
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror}") from None


def open_private(path: str | Path, flags: int) -> int:
    """Open a file as `open`'s `opener`. If that creates it, only its owner may read it."""
    return os.open(path, flags, 0o600)


def replace_file(path: Path, parts: Iterable[bytes], *, private: bool = False) -> None:
    """Replace a file atomically, so that no reader or crash sees half of it. A symlink and the file's mode are kept."""
    if path.exists() and not path.is_file():  # a pipe or a terminal
        path.write_bytes(b"".join(parts))
        return
    target = path.resolve()
    draft = target.with_name(f".tuner-{uuid.uuid4().hex}")
    try:
        with open(draft, "xb", opener=open_private if private else None) as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()
