"""The tables of the database, as the current schema has them."""

from typing import Any, TypeVar

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Row,
    Table,
    Text,
    UniqueConstraint,
    func,
)

from tuner.storage.records import KEY, ProblemKey, Trial, Winner

VERSION = 4

metadata = MetaData()


def _call_id(**options: Any) -> Column[str]:
    """Make the column that tells the calls of one key apart. It is empty for an operation, whose key is its call."""
    return Column("call_id", Text, nullable=False, server_default="", info={"since": 4}, **options)


def _unique(table: str, *columns: str, indexed: str) -> tuple[UniqueConstraint, Index]:
    """Make a unique constraint, and for PostgreSQL a hash index to replace it.

    PostgreSQL's B-trees hold no row over 2.7 kB. There, rows stay unique because writers take turns.
    """
    return (
        UniqueConstraint(*columns).ddl_if(callable_=lambda *_, **context: context["dialect"].name != "postgresql"),
        Index(f"ix_{table}_{indexed}", indexed).ddl_if(dialect="postgresql", callable_=_use_hash),
    )


def _use_hash(ddl: Any, target: Any, *_: Any, **__: Any) -> bool:
    """Make an index a hash index as it is created. Saying so earlier would import the dialect in every program."""
    target.dialect_kwargs["postgresql_using"] = "hash"
    return True


schema_version = Table("tuner_schema", metadata, Column("version", Integer, nullable=False))

problems = Table(
    "problems",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("operation", Text, nullable=False),
    Column("problem", Text, nullable=False),
    Column("device", Text, nullable=False),
    Column("toolchain", Text, nullable=False),
    Column("label", Text, nullable=False),
    Column("flops", Double, nullable=False),
    Column("min_bytes", BigInteger, nullable=False),
    # The number of the current search; forcing starts the next. Trials of earlier ones are kept.
    Column("search", Integer, nullable=False, default=1),
    # Whether a final has been held since the last trial.
    Column("settled", Boolean, nullable=False, default=False),
    # Names the forced run that started the current search, until that search has had its final or the run has ended.
    Column("forced_by", Text),
    *_unique("problems", *KEY, indexed="problem"),
)

trials = Table(
    "trials",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("problem_id", ForeignKey("problems.id"), nullable=False, index=True),
    Column("search", Integer, nullable=False),
    Column("stage", Text, nullable=False),
    Column("instance", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("time_us", Double),
    Column("reason", Text),
    Column("elapsed_s", Double, nullable=False),
    Column("created", DateTime, nullable=False, default=func.now()),
    *(Column(name, Integer, info={"since": 3}) for name in ("registers", "spills", "shared_bytes")),
    _call_id(),
)

winners = Table(
    "winners",
    metadata,
    Column("problem_id", ForeignKey("problems.id"), primary_key=True),
    Column("fingerprint", Text, primary_key=True),
    Column("instance", Text, nullable=False),
    Column("time_us", Double, nullable=False),
    Column("spread_us", Double, nullable=False),
    Column("default_us", Double),
    Column("torch_us", Double),
    Column("ceiling_bytes_per_s", Double),
    Column("created", DateTime, nullable=False, default=func.now()),
    Column("default_instance", Text, info={"since": 4}),
    _call_id(primary_key=True),
)

# The values of each config that a trial or a winner names, as a JSON object.
config_values = Table(
    "config_values",
    metadata,
    Column("operation", Text, nullable=False),
    Column("instance", Text, nullable=False),
    Column("config", Text, nullable=False),
    *_unique("config_values", "operation", "instance", indexed="instance"),
    info={"since": 4},
)

# A list of configs, as a JSON object with the values of each by its name.
config_lists = Table(
    "config_lists",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("configs", Text, nullable=False),
    info={"since": 4},
)

# The lists that the searches of a problem could choose from.
searched_lists = Table(
    "searched_lists",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("problem_id", ForeignKey("problems.id"), nullable=False, index=True),
    Column("search", Integer, nullable=False),
    _call_id(),
    Column("fingerprint", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("size", Integer, nullable=False),
    info={"since": 4},
)

# What each winner has been verified for. `outcome` has the other fields of a `Check`, as a JSON object.
checks = Table(
    "checks",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("problem_id", ForeignKey("problems.id"), nullable=False, index=True),
    Column("instance", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    info={"since": 4},
)

# A tuned problem's evidence for predictions. It is derived from the trials, and `format` says how.
evidence = Table(
    "evidence",
    metadata,
    Column("problem_id", ForeignKey("problems.id"), primary_key=True),
    Column("format", Integer, nullable=False),
    # Each write takes the next number, so a reader can tell that there is more.
    Column("revision", Integer, nullable=False, index=True),
    Column("features", Text, nullable=False),
    Column("trials", Text, nullable=False),
    info={"since": 2},
)

# The call that a decorated kernel was tuned on, as JSON without its tensors' values. A recheck repeats it.
saved_calls = Table(
    "saved_calls",
    metadata,
    Column("problem_id", ForeignKey("problems.id"), primary_key=True),
    Column("call", Text, nullable=False),
    _call_id(primary_key=True),
    info={"since": 3},
)

Record = TypeVar("Record", ProblemKey, Trial, Winner)


def record(kind: type[Record], row: Row[Any]) -> Record:
    """Make a record from a row that has a column for each of its fields."""
    values = row._mapping
    return kind(**{name: values[name] for name in kind.__dataclass_fields__})
