"""Decodes the data that schemas 1 to 3, and the tables of those releases, held only inside strings."""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

CRC_LIST = "crc32:"  # starts the digest of a list of configs that was stored as the joined CRCs of their names

_SETTING = re.compile(r"(?:^|,)(\w+)=(.*?)(?=,\w+=|$)", re.DOTALL)  # a value may have commas of its own
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d{1,30})?(e[+-]\d\d)?")
_WORDS = {"none": None, "True": True, "False": False}


def values_in_name(name: str) -> dict[str, Any]:
    """Read a config's values out of its name."""
    settings = _SETTING.findall(name.partition(":")[2])
    return {key: json.loads(text) if _NUMBER.fullmatch(text) else _WORDS.get(text, text) for key, text in settings}


def names_in_list(digest: str, names: Mapping[str, str]) -> frozenset[str]:
    """Return today's names of the configs in a list of CRCs. `names` maps each possible old name to today's."""
    crcs = set(re.findall(".{8}", digest.removeprefix(CRC_LIST)))
    return frozenset(today for name, today in names.items() if f"{zlib.crc32(name.encode()):08x}" in crcs)
