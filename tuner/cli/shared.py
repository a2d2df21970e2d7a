"""What several commands need."""

import json
from argparse import Namespace
from typing import Any

from tuner import settings
from tuner.storage.database import Database


def database_of(arguments: Namespace) -> Database:
    return Database(arguments.db or settings.database())


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
