"""Contracts: their versions, the Avro specification's rules between them, and the registers that follow them."""

import json
import re
from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import count
from uuid import UUID

import pyarrow as pa
import pytest
from adbc_driver_manager import Error

from engines import as_published
from harness import Server, rows
from producers import (
    array,
    assert_refused,
    avro_sample,
    columns_of,
    confluent,
    container,
    decimal,
    enum,
    events_of,
    field,
    fixed,
    follow,
    logical,
    mapping,
    post_avro,
    post_json,
    record,
    register,
    single_objects,
)
from readers import READERS

REGISTER = "CALL system.register_contract(name => ?, avro => ?)"
CHECK = "CALL system.check_contract(name => ?, avro => ?)"
ID = field("id", "long")
NUMBERS = count()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("contracts") / "data") as server:
        yield server.start()


@pytest.fixture(scope="module")
def admin(shared):
    return shared.connect()


@pytest.fixture
def name():
    """For a contract and its register on the shared server."""
    return f"c{next(NUMBERS)}"


def id_of(db, name: str, version: int) -> int:
    return db.value("SELECT id FROM system.contracts WHERE name = ? AND version = ?", (name, version))


def problem_with(db, name: str, schema) -> str | None:
    """Checking must change nothing, and foretell what registering then does."""
    head, arguments = db.head(), (name, json.dumps(schema))
    [(is_compatible, version, problem)] = db.rows(CHECK, arguments)
    assert db.head() == head
    assert is_compatible == (problem is None)
    if is_compatible:
        assert db.value(REGISTER, arguments) == version
    else:
        assert_refused(db, REGISTER, problem, parameters=arguments)
    return problem


def having(kind, **attributes) -> dict:
    return record(ID, field("x", kind, **attributes))


def inner(*fields, name="inner", **attributes) -> dict:
    return record(*fields, name=name, **attributes)


PRIMITIVES = ["null", "boolean", "int", "long", "float", "double", "bytes", "string"]
PROMOTIONS = {
    "int": ["long", "float", "double"],
    "long": ["float", "double"],
    "float": ["double"],
    "string": ["bytes"],
    "bytes": ["string"],
}


@pytest.mark.parametrize("written", PRIMITIVES)
def test_a_primitive_is_read_only_as_itself_or_a_promotion(admin, name, written):
    register(admin, name, having(written))
    problems = {read: admin.rows(CHECK, (name, json.dumps(having(read))))[0][2] for read in PRIMITIVES}
    assert {read for read, problem in problems.items() if not problem} == {written, *PROMOTIONS.get(written, [])}
    for read, problem in problems.items():
        assert not problem or f"field x is written as {written}, which cannot be read as {read}" in problem


# The writer's schema, the reader's, and the words of the refusal if the reader cannot read the writer's data.
RESOLUTIONS = {
    "field-added-with-default": (record(ID), having("int", default=1), None),
    "field-added-without-default": (record(ID), having("int"), ["field x", "no default"]),
    "optional-is-no-default": (record(ID), having(["null", "int"]), ["field x", "no default"]),
    "field-removed": (having("int"), record(ID), None),
    "fields-reordered": (having("int"), record(field("x", "int"), ID), None),
    "field-renamed-with-alias": (having("int"), record(ID, field("y", "int", aliases=["x"])), None),
    "field-renamed-without-alias": (having("int"), record(ID, field("y", "int")), ["field y", "no default"]),
    "only-the-readers-alias-counts": (record(ID, field("y", "int", aliases=["x"])), having("int"), ["field x"]),
    "alias-of-another-type": (
        having("string"),
        record(ID, field("y", "int", aliases=["x"], default=0)),
        ["field y", "string", "int"],
    ),
    "record-renamed-with-alias": (record(ID), record(ID, name="other", aliases=["event"]), None),
    "record-renamed-without-alias": (record(ID), record(ID, name="other"), ["event", "other", "alias"]),
    "namespace-changed": (record(ID, namespace="a"), record(ID, namespace="b"), None),
    "symbol-added": (having(enum("A")), having(enum("A", "B")), None),
    "symbols-reordered": (having(enum("A", "B")), having(enum("B", "A")), None),
    "symbol-removed": (having(enum("A", "B")), having(enum("A")), ["field x", "B", "no default"]),
    "symbol-removed-with-default": (having(enum("A", "B")), having(enum("A", default="A")), None),
    "a-fields-default-is-not-its-enums": (having(enum("A", "B")), having(enum("A"), default="A"), ["field x", "B"]),
    "enum-renamed": (having(enum("A")), having(enum("A", name="hue")), ["field x", "alias"]),
    "enum-renamed-with-alias": (having(enum("A")), having(enum("A", name="hue", aliases=["colour"])), None),
    "enum-as-string": (having(enum("A")), having("string"), ["field x", "enum", "string"]),
    "made-optional": (having("int"), having(["null", "int"]), None),
    "made-optional-and-promoted": (having("int"), having(["null", "long"]), None),
    "made-required": (having(["null", "int"]), having("int"), ["field x", "required"]),
    "made-required-with-default": (having(["null", "int"]), having("int", default=0), ["field x", "required"]),
    "branch-added": (having(["int", "string"]), having(["null", "string", "int"]), None),
    "branch-removed": (having(["null", "int", "string"]), having(["null", "int"]), ["field x", "string"]),
    "no-branch-fits": (having("boolean"), having(["int", "string"]), ["field x", "no branch"]),
    "every-branch-promoted": (having(["int", "long"]), having("double"), None),
    "fixed-resized": (having(fixed(4)), having(fixed(8)), ["field x", "sizes"]),
    "fixed-renamed": (having(fixed(4)), having(fixed(4, "sum")), ["field x", "names"]),
    "fixed-as-bytes": (having(fixed(4)), having("bytes"), ["field x", "fixed", "bytes"]),
    "decimal-precision": (having(decimal(9, 2)), having(decimal(12, 2)), ["field x", "precision"]),
    "decimal-scale": (having(decimal(9, 2)), having(decimal(9, 3)), ["field x", "scale"]),
    "decimal-made-optional": (having(decimal(9, 2)), having(["null", decimal(9, 2)]), None),
    "optional-decimal-rescaled": (having(["null", decimal(9, 2)]), having(["null", decimal(9, 3)]), ["scale"]),
    "decimal-as-bytes": (having(decimal(9, 2)), having("bytes"), ["field x", "logical type"]),
    "millis-as-micros": (
        having(logical("timestamp-millis", "long")),
        having(logical("timestamp-micros", "long")),
        ["field x", "timestamp-millis", "timestamp-micros", "logical type"],
    ),
    "int-as-date": (having("int"), having(logical("date", "int")), ["field x", "logical type"]),
    "unknown-logical-type": (having("int"), having(logical("shoe-size", "int")), None),
    "items-promoted": (having(array("int")), having(array("long")), None),
    "items-narrowed": (having(array("long")), having(array("int")), ["field x", "long", "int"]),
    "values-promoted": (having(mapping("float")), having(mapping("double")), None),
    "array-as-map": (having(array("int")), having(mapping("int")), ["field x", "array", "map"]),
    "nested-field-with-default": (having(inner(ID)), having(inner(ID, field("y", "int", default=0))), None),
    "nested-field-without-default": (
        having(["null", array(inner(ID))]),
        having(["null", array(inner(ID, field("y", "int")))]),
        ["field x.y", "no default"],
    ),
    "recursive": (
        having(["null", "event"]),
        record(ID, field("x", ["null", "event"]), field("y", "int", default=0)),
        None,
    ),
    "recursive-record-made-longer-at-the-top": (
        having(inner(field("next", ["null", inner(field("next", "null"), name="tail", aliases=["inner"])]))),
        having(inner(field("next", ["null", "inner"]), aliases=["tail"])),
        None,
    ),
}


@pytest.mark.parametrize("mode", ["BACKWARD", "FORWARD"])
@pytest.mark.parametrize(("writer", "reader", "words"), RESOLUTIONS.values(), ids=RESOLUTIONS)
def test_resolution(admin, name, mode, writer, reader, words):
    old, new = (writer, reader) if mode == "BACKWARD" else (reader, writer)
    register(admin, name, old, mode)
    problem = problem_with(admin, name, new)
    assert (problem is None) == (words is None), problem
    assert not words or all(word in problem for word in [name, mode, "version 1", *words]), problem


# Version 1 has `a` and version 2 has `b`, as ints with defaults, so that every mode takes both.
THIRD_VERSIONS = {
    "fits all": (record(ID, field("c", "int", default=0)), []),
    "cannot read 2": (record(ID, field("b", "boolean", default=True)), ["BACKWARD", "FORWARD", "FULL"]),
    "cannot read any": (record(ID, field("c", "int")), ["BACKWARD", "FULL"]),
    "none can read it": (record(field("b", "int", default=0)), ["FORWARD", "FULL"]),
    "cannot read 1": (record(ID, field("b", "int")), ["BACKWARD_TRANSITIVE", "FULL_TRANSITIVE"]),
    "1 cannot read it": (record(ID, field("a", "long", default=0)), ["FORWARD_TRANSITIVE", "FULL_TRANSITIVE"]),
}
MODES = ["NONE", *(mode + reach for mode in ["BACKWARD", "FORWARD", "FULL"] for reach in ["", "_TRANSITIVE"])]


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_compares_in_its_direction_and_as_far_back_as_it_says(admin, name, mode):
    for number, (case, (third, refusing)) in enumerate(THIRD_VERSIONS.items()):
        own = f"{name}_{number}"
        register(admin, own, record(ID, field("a", "int", default=0)), mode)
        register(admin, own, record(ID, field("b", "int", default=0)))
        problem = problem_with(admin, own, third)
        assert bool(problem) == mode.startswith(tuple(refusing)), (case, problem)
        assert not problem or f"Under {mode}," in problem


def test_versions_count_from_1_and_a_known_schema_changes_nothing(db):
    first, second = record(ID), having("int", default=0)
    assert [register(db, "a", schema) for schema in (first, second, first, second)] == [1, 2, 1, 2]
    assert db.value(REGISTER, ("a", json.dumps(second, indent=2, sort_keys=True))) == 2
    assert db.head() == 2
    assert register(db, "b", second) == 1
    listing = "SELECT name, version, id, compatibility, commit FROM system.contracts {} ORDER BY commit"
    default = "BACKWARD_TRANSITIVE"
    assert db.rows(listing.format("")) == [("a", 1, 1, default, 1), ("a", 2, 2, default, 2), ("b", 1, 2, default, 3)]
    assert json.loads(db.value("SELECT avro FROM system.contracts WHERE name = 'b'")) == second

    assert db.rows("CALL system.set_compatibility('a', 'none')") == [("a", "NONE")]
    assert register(db, "a", having("string")) == 3
    assert db.rows(listing.format("VERSION AS OF 1")) == [("a", 1, 1, default, 1)]
    assert_refused(db, "CALL system.set_compatibility('a', 'SIDEWAYS')", "SIDEWAYS", "BACKWARD")


def test_a_changed_default_or_doc_is_a_new_version(admin, name):
    schemas = [having("int", default=0), having("int", default=1), having("int", default=1, doc="Pieces")]
    assert [register(admin, name, schema) for schema in schemas] == [1, 2, 3]


def test_another_registrys_id_is_kept(server, db):
    follow(db, "t", record(ID), id=17)
    assert register(db, "t", record(ID), id=17) == 1
    with pytest.raises(Error, match="17"):
        register(db, "other", having("int"), id=17)
    with pytest.raises(Error, match="17"):
        register(db, "t", record(ID), id=18)
    with pytest.raises(Error, match="An id is from 1"):
        register(db, "other", having("int"), id=2**31)
    register(db, "t", having("int", default=5))
    assert id_of(db, "t", 2) == 18
    assert post_avro(server, "t", confluent(17, record(ID), [{"id": 1}])).counts() == (1, 0)
    assert events_of(db, "t") == [{"id": 1, "x": 5}]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ("{", ["not JSON"]),
        (having("integer"), ["field x", "integer"]),
        (having("int", default="one"), ["field x", "default"]),
        (having("int", default=2**31), ["field x", "default"]),
        (having(enum("A", default="B")), ["field x", "default"]),
        (having(enum("A", "A")), ["field x", "twice"]),
        (having(["int", "int"]), ["field x", "twice"]),
        (having(["null", ["int"]]), ["field x", "union"]),
        (record(ID, ID), ["id", "twice"]),
        (record(field("no-dash", "int")), ["no-dash"]),
        ({"type": "record", "name": "event"}, ["fields"]),
        ('{"type":"array","items":' * 50 + '"int"' + "}" * 50, ["deep"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_schema_that_is_not_valid_is_refused(admin, name, schema, words):
    text = schema if isinstance(schema, str) else json.dumps(schema)
    assert_refused(admin, REGISTER, *words, parameters=(name, text))


def test_the_avro_projects_canonical_forms_and_fingerprints(admin, name):
    text = re.sub(r"(?m)^(#|//).*\n", "", avro_sample("schema-tests.txt").read_text())
    cases = re.findall(r"<<INPUT(?: (.+)|\n((?s:.+?))\nINPUT)\n<<canonical (.+)\n(?:<<fingerprint (.+))?", text)
    assert len(cases) == 34
    for number, (line, lines, canonical, fingerprint) in enumerate(cases):
        own = f"{name}_{number}"
        admin.value(REGISTER, (own, line or lines))
        [found] = admin.rows("SELECT canonical_form, fingerprint FROM system.contracts WHERE name = ?", (own,))
        assert found == (canonical, int(fingerprint or found[1])), number


MOMENT = datetime(2026, 10, 21, 9, 14, 15, 123456)
MILLIS = datetime(1969, 7, 20, 20, 17, 40, 123000)
KEY = UUID("123e4567-e89b-12d3-a456-426614174000")
LARGE = Decimal("-" + "9" * 28 + "." + "9" * 10)
LINE = inner(field("sku", "string"), field("price", ["null", decimal(9, 2)]), name="line")
# Each Avro type, its column's type, a value to send, and what is stored if that is not the same.
TYPES = {
    "flag": ("boolean", "BOOLEAN", True),
    "small": ("int", "INTEGER", -(2**31)),
    "big": ("long", "BIGINT", 2**63 - 1),
    "single": ("float", "REAL", 1.5),
    "twice": ("double", "DOUBLE", 0.1),
    "raw": ("bytes", "VARBINARY", b"\0\xff"),
    "words": ("string", "VARCHAR", "zürich 東京 🚚"),
    "digest": (fixed(3), "VARBINARY", b"\x01\x02\xfe"),
    "colour": (enum("RED", "GREEN"), "VARCHAR", "GREEN"),
    "money": (decimal(12, 2), "DECIMAL(12,2)", Decimal("-1.28")),
    "vast": (decimal(38, 10), "DECIMAL(38,10)", LARGE),
    "packed": (fixed(5, "packed") | decimal(9, 3) | {"type": "fixed"}, "DECIMAL(9,3)", Decimal("-0.001")),
    "uuid": (logical("uuid", "string"), "VARCHAR", KEY, str(KEY)),
    "uuid16": (fixed(16, "uuid16", logicalType="uuid"), "VARCHAR", KEY.bytes, str(KEY)),
    "day": (logical("date", "int"), "DATE", date(1969, 12, 31)),
    "time_ms": (logical("time-millis", "int"), "TIME", MILLIS.time()),
    "time_us": (logical("time-micros", "long"), "TIME", time(23, 59, 59, 999999)),
    "at_ms": (logical("timestamp-millis", "long"), "TIMESTAMPTZ", MILLIS.replace(tzinfo=UTC)),
    "at_us": (logical("timestamp-micros", "long"), "TIMESTAMPTZ", MOMENT.replace(tzinfo=UTC)),
    "at_ns": (logical("timestamp-nanos", "long"), "TIMESTAMPTZ", 1000, datetime(1970, 1, 1, 0, 0, 0, 1, UTC)),
    "local_ms": (logical("local-timestamp-millis", "long"), "TIMESTAMP", MILLIS),
    "local_us": (logical("local-timestamp-micros", "long"), "TIMESTAMP", MOMENT),
    "grid": (array(array(["null", "int"])), "INTEGER[][]", [[1, None], []]),
    "counts": (mapping(array("long")), None, {"a": [1], "b": []}, [("a", [1]), ("b", [])]),
    "line": (LINE, None, {"sku": "bolt", "price": Decimal("0.10")}),
    "lines": (array("line"), None, [{"sku": "nut", "price": None}, {"sku": "", "price": Decimal("2.50")}]),
}


@pytest.mark.parametrize("is_optional", [False, True], ids=["required", "optional"])
def test_every_type_arrives_intact_in_each_framing_and_in_the_files(shared, admin, name, is_optional):
    schema = record(*(field(own, ["null", kind] if is_optional else kind) for own, (kind, *_) in TYPES.items()))
    follow(admin, name, schema)
    types = {own: kind + " NOT NULL" * (not is_optional) for own, (_, kind, *_) in TYPES.items() if kind}
    assert list(columns_of(admin, name)) == list(TYPES)
    assert columns_of(admin, name).items() >= types.items()

    nulls = [dict.fromkeys(TYPES)] * is_optional
    sent, stored = ([*nulls, {own: case[place] for own, case in TYPES.items()}] for place in (2, -1))
    for body in container(schema, sent), single_objects(schema, sent), confluent(id_of(admin, name, 1), schema, sent):
        assert post_avro(shared, name, body).counts() == (len(sent), 0)
    assert events_of(admin, name) == stored * 3

    admin.run(f"CALL system.publish('{name}')")
    assert events_of(admin, name) == stored * 3
    for reader, read in READERS.items():
        found = read(admin.about(name, "location"), "flag IS NOT NULL").select(list(TYPES))
        clocks = {own: as_published(stored[-1][own]) for own in ("time_ms", "time_us")}
        assert found.to_pylist() == [stored[-1] | clocks] * 3, reader


@pytest.mark.parametrize(
    "kind", ["null", ["int", "string"], ["null", "event"], decimal(39, 0), inner()], ids=lambda kind: str(kind)[:24]
)
def test_a_type_that_iceberg_cannot_hold_makes_no_register(admin, name, kind):
    register(admin, name, having(kind))
    assert_refused(admin, f"CREATE TABLE {name} WITH ('contract' = '{name}')", "field x", "Iceberg")


@pytest.mark.parametrize(
    ("kind", "written", "value", "words"),
    [
        (logical("timestamp-nanos", "long"), "long", 1001, ["row 2", "field x", "precision"]),
        (logical("timestamp-millis", "long"), "long", 2**62, ["row 2", "field x", "range"]),
        (logical("time-millis", "int"), "int", 90_000_000, ["2", "x"]),
        (decimal(2, 0), "bytes", bytes([100]), ["row 2", "field x", "2 digits"]),
        ("string", "bytes", b"\xff", ["row 2", "field x", "UTF-8"]),
        ("int", "long", 2**31, ["row 2", "field x", "32 bits"]),
        (enum("A"), "int", 1, ["row 2", "field x", "enum"]),
    ],
    ids=["nanos", "far-future", "25-o-clock", "decimal", "string", "int", "enum"],
)
def test_a_value_that_its_type_cannot_hold_is_refused(shared, admin, name, kind, written, value, words):
    follow(admin, name, having(kind))
    events = [{"id": 1, "x": b"\0" if written == "bytes" else 0}, {"id": 2, "x": value}]
    post_avro(shared, name, confluent(id_of(admin, name, 1), having(written), events)).assert_refused(400, *words)
    assert events_of(admin, name) == []


class TestEvolution:
    FIRST = record(
        ID,
        field("qty", "int"),
        field("who", "string"),
        field("fax", "string"),
        field("line", inner(field("sku", "string"), field("size", "float"))),
    )
    SECOND = record(
        ID,
        field("customer", "string", aliases=["who"]),
        field("qty", "long"),
        field("currency", "string", default="EUR"),
        field(
            "line",
            inner(
                field("unit", "string", default="m"), field("size", "double"), field("item", "string", aliases=["sku"])
            ),
        ),
    )
    OLD = (("qty", 2), ("who", "acme"), ("fax", "555"), ("line", {"sku": "bolt", "size": 1.5}))
    NEW = (
        ("qty", 2**40),
        ("customer", "birch"),
        ("currency", "NOK"),
        ("line", {"item": "nut", "size": 0.1, "unit": "cm"}),
    )

    def test_registers_follow_in_the_same_commit_and_take_both_versions(self, server, db):
        follow(db, "t", self.FIRST)
        db.run("CREATE TABLE twin WITH ('contract' = 't')", "CREATE VIEW v AS SELECT id, who, line.sku AS sku FROM t")
        post_avro(server, "t", container(self.FIRST, [dict(self.OLD, id=1)])).counts()
        db.run("CALL system.publish()")
        post_avro(server, "t", container(self.FIRST, [dict(self.OLD, id=2)])).counts()
        before = db.head()
        register(db, "t", self.SECOND)
        assert db.head() == before + 1
        assert columns_of(db, "t") == columns_of(db, "twin")
        assert list(columns_of(db, "t").items())[:4] == [
            ("id", "BIGINT NOT NULL"),
            ("qty", "BIGINT NOT NULL"),
            ("customer", "VARCHAR NOT NULL"),
            ("fax", "VARCHAR"),
        ]

        mixed = [
            single_objects(self.FIRST, [dict(self.OLD, id=3)]),
            confluent(id_of(db, "t", 2), self.SECOND, [dict(self.NEW, id=4)]),
            confluent(id_of(db, "t", 1), self.FIRST, [dict(self.OLD, id=5)]),
        ]
        assert post_avro(server, "t", b"".join(mixed)).counts() == (3, 0)
        # What was stored stays as it was. Only later events of the first version take the defaults.
        stored = (2, "acme", "555", {"item": "bolt", "size": 1.5, "unit": None}, None)
        late = (2, "acme", "555", {"item": "bolt", "size": 1.5, "unit": "m"}, "EUR")
        new = (2**40, "birch", None, {"item": "nut", "size": 0.1, "unit": "cm"}, "NOK")
        expected = [(id, *row) for id, row in enumerate([stored, stored, late, new, late], 1)]
        for restart in None, server.kill, server.stop:
            if restart:
                restart()
                db = server.start().connect()
            assert [tuple(event.values()) for event in events_of(db, "t")] == expected
            assert events_of(db, f"t VERSION AS OF {before}") == [dict(self.OLD, id=1), dict(self.OLD, id=2)]
            assert db.rows("SELECT who, sku FROM v WHERE id IN (1, 4) ORDER BY id") == [
                ("acme", "bolt"),
                ("birch", "nut"),
            ]
        for reader, read in READERS.items():
            assert rows(read(db.about("t", "location")).sort_by("id").select(range(6))) == expected, reader

    def test_a_register_made_later_takes_earlier_versions_that_lose_nothing(self, shared, admin, name):
        register(admin, name, record(ID))
        follow(admin, name, having("int", default=7))
        assert post_avro(shared, name, single_objects(record(ID), [{"id": 1}])).counts() == (1, 0)
        assert events_of(admin, name) == [{"id": 1, "x": 7}]

    def test_a_register_made_later_does_not_lose_an_earlier_versions_field(self, shared, admin, name):
        register(admin, name, having("int"))
        follow(admin, name, record(ID))
        answer = post_avro(shared, name, single_objects(having("int"), [{"id": 1, "x": 5}]))
        assert events_of(admin, name) == ([{"id": 1, "x": 5}] if answer.status == 200 else []), answer

    def test_a_field_that_is_renamed_twice_takes_all_three_names(self, shared, admin, name):
        versions = [record(field(own, "int", aliases=list("abc"[:place]))) for place, own in enumerate("abc")]
        follow(admin, name, versions[0])
        for schema in versions[1:]:
            register(admin, name, schema)
        for number, schema in enumerate(versions):
            post_avro(shared, name, single_objects(schema, [{"abc"[number]: number}])).counts()
        assert events_of(admin, name) == [{"c": 0}, {"c": 1}, {"c": 2}]

    def test_a_removed_symbol_is_read_as_the_enums_default(self, shared, admin, name):
        first = having(enum("OTHER", "RED", "MAUVE"))
        follow(admin, name, first)
        register(admin, name, having(enum("RED", "OTHER", default="OTHER")))
        post_avro(shared, name, container(first, [{"id": 1, "x": "RED"}, {"id": 2, "x": "MAUVE"}])).counts()
        assert events_of(admin, name) == [{"id": 1, "x": "RED"}, {"id": 2, "x": "OTHER"}]

    def test_a_version_that_the_latest_cannot_read_is_no_longer_taken(self, shared, admin, name):
        follow(admin, name, record(ID), compatibility="NONE")
        post_avro(shared, name, container(record(ID), [{"id": 1}])).counts()
        register(admin, name, having("int"))
        post_avro(shared, name, container(record(ID), [{"id": 2}])).assert_refused(
            400, "Version 2", "field x", "default"
        )
        post_json(shared, name, [{"id": 2}]).assert_refused(400, "x", "NULL")
        assert events_of(admin, name) == [{"id": 1, "x": None}]

    @pytest.mark.parametrize(("old", "new"), [("int", "double"), ("long", "float"), ("string", "bytes")])
    def test_a_promotion_that_iceberg_lacks_is_refused_while_a_register_follows(self, admin, name, old, new):
        follow(admin, name, having(old))
        problem = problem_with(admin, name, having(new))
        assert all(word in problem for word in [f"register {name}", "column x", "Iceberg"]), problem
        admin.run(f"DROP TABLE {name}")
        assert problem_with(admin, name, having(new)) is None

    def test_an_unregistered_schema_is_taken_only_if_nothing_is_lost(self, shared, admin, name):
        follow(admin, name, record(ID, field("x", "double"), field("y", inner(ID), default={"id": 0})))
        post_avro(shared, name, container(having("int"), [{"id": 1, "x": 3}])).counts()
        more = record(ID, field("x", "int"), field("y", inner(ID, field("z", "int"))))
        post_avro(shared, name, container(more, [])).assert_refused(400, "y.z", "lost")
        post_avro(shared, name, container(having("string"), [])).assert_refused(400, "field x", "string", "double")
        post_avro(shared, name, single_objects(more, [{"id": 1, "x": 1, "y": {"id": 1, "z": 1}}])).assert_refused(
            400, "fingerprint"
        )
        assert events_of(admin, name) == [{"id": 1, "x": 3.0, "y": {"id": 0}}]


def test_the_contract_holds_for_sql_json_and_ingest_too(shared, admin, name):
    colours = field("colours", array("colour"), default=[])
    follow(
        admin,
        name,
        record(ID, field("x", enum("RED", "GREEN"), default="RED"), colours, field("sum", ["null", fixed(2)])),
    )
    admin.run(f"INSERT INTO {name} (id) VALUES (1)")
    admin.ingest(name, pa.table({"id": [2]}), "append")
    post_json(shared, name, [{"id": 3}]).counts()
    assert events_of(admin, name) == [{"id": id, "x": "RED", "colours": [], "sum": None} for id in (1, 2, 3)]

    assert_refused(admin, f"INSERT INTO {name} (id, x) VALUES (4, 'RED'), (5, 'BLUE')", "Row 2", "x", "BLUE", "GREEN")
    assert_refused(admin, f"INSERT INTO {name} (id, x) VALUES (4, NULL)", "x", "NULL")
    assert_refused(admin, f"INSERT INTO {name} (id, sum) VALUES (4, X'01')", "sum", "2 bytes")
    bad = [{"id": 4, "colours": []}, {"id": 5, "colours": ["RED", "BLUE"]}]
    post_json(shared, name, bad).assert_refused(400, "Line 2", "colours", "BLUE")
    with pytest.raises(Error, match="BLUE"):
        admin.ingest(name, pa.table({"id": [4], "x": ["BLUE"]}), "append")


def test_a_nested_field_that_the_contract_requires_cannot_be_left_out(shared, admin, name):
    follow(admin, name, having(inner(field("sku", "string"), field("qty", "int"))))
    post_json(shared, name, [{"id": 1, "x": {"sku": "bolt"}}]).assert_refused(400, "Line 1", "x")


def test_only_the_contract_gives_its_register_columns(admin, name):
    follow(admin, name, having("int"))
    for change in "ADD y INT", "DROP x", "RENAME x TO y", "ALTER x TYPE BIGINT", "ALTER x DROP NOT NULL":
        assert_refused(admin, f"ALTER TABLE {name} {change}", f"contract {name}", "new version")
    assert_refused(admin, f"ALTER TABLE {name} SET ('contract' = 'other')", "only at CREATE")
    assert_refused(admin, f"CREATE TABLE own (id BIGINT) WITH ('contract' = '{name}')", "Leave out")
    assert_refused(admin, "CREATE TABLE own WITH ('contract' = 'unheard_of')", "no contract unheard_of")
    admin.run(f"ALTER TABLE {name} SET ('freshness' = '5 minutes')")
    [definition] = admin.arrow(f"SHOW CREATE TABLE {name}")["definition"].to_pylist()
    assert definition == f"CREATE REGISTER TABLE {name} WITH ('freshness' = '5 minutes', 'contract' = '{name}')"


def test_a_schemas_doc_becomes_comments_and_overwrites_none(admin, name):
    follow(admin, name, record(field("id", "long", doc="From the till"), doc="Sales"))
    admin.run(f"COMMENT ON COLUMN {name}.id IS 'Ours'")
    register(admin, name, record(field("id", "long", doc="Theirs"), field("x", "int", default=0, doc="Pieces")))
    assert [row[-1] for row in admin.rows(f"DESCRIBE {name}")][:2] == ["Ours", "Pieces"]
    assert admin.value("SELECT comment FROM information_schema.tables WHERE table_name = ?", (name,)) == "Sales"


def test_only_an_admin_changes_contracts_and_others_see_what_they_use(server, db):
    follow(db, "t", record(ID))
    follow(db, "secret", having("int"))
    module, person, agent = (
        server.connect(server.bearer(db.value(f"CREATE {kind} {kind[0]}"))) for kind in ["module", "person", "agent"]
    )
    db.run("GRANT SELECT ON t TO p, a")
    for client, seen in (module, ["secret", "t"]), (person, ["t"]), (agent, ["t"]):
        assert client.arrow("SELECT name FROM system.contracts ORDER BY 1")["name"].to_pylist() == seen
        with pytest.raises(Error, match="admin"):
            register(client, "t", having("int", default=0))
        with pytest.raises(Error, match="admin"):
            client.rows("CALL system.set_compatibility('t', 'NONE')")
    assert module.rows(CHECK, ("t", json.dumps(having("int", default=0)))) == [(True, 2, None)]
    with pytest.raises(Error, match="no contract secret"):
        person.rows(CHECK, ("secret", json.dumps(record(ID))))
    assert db.value("SELECT count(*) FROM system.contracts") == 2
