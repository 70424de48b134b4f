"""Other engines, which read the Iceberg, Delta, Hudi and Paimon files with no help from asofdb."""

import json
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import duckdb
import fastavro
import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder
from hudi import HudiTable
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import StaticTable
from pypaimon import CatalogFactory


def open_duckdb(*extensions: str) -> duckdb.DuckDBPyConnection:
    """Extensions come from their Python packages, so nothing is downloaded or installed."""
    duck = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
    duck.execute("SET TimeZone = 'UTC'")
    for name in extensions:
        folder = files(f"duckdb_extension_{name}") / "extensions" / f"v{duckdb.__version__}"
        duck.load_extension(str(folder / f"{name}.duckdb_extension"))
    return duck


def read_with_duckdb(location: str, condition: str = "true") -> pa.Table:
    with open_duckdb("avro", "iceberg") as duck:
        return duck.execute(f"SELECT * FROM iceberg_scan(?) WHERE {condition}", [location]).to_arrow_table()


def read_with_pyiceberg(location: str, condition="true") -> pa.Table:
    return StaticTable.from_metadata(location).scan(row_filter=condition).to_arrow()


def open_catalog(data: Path) -> SqlCatalog:
    return SqlCatalog("asofdb", uri=f"sqlite:///{quote(str(data / 'catalog.db'))}")


READERS = {"pyiceberg": read_with_pyiceberg, "duckdb": read_with_duckdb}


def register_folder(data: Path, name: str) -> Path:
    [folder] = data.glob(f"warehouse/registers/*-{name}")
    return folder


def exposed_folder(data: Path, name: str) -> Path:
    [folder] = data.glob(f"warehouse/exposed/*-{name}")
    return folder


def read_with_hudi(folder: Path) -> pa.Table:
    batches = HudiTable(str(folder)).read()
    return pa.Table.from_batches(batches) if batches else pa.table({})


def read_with_deltalake(folder: Path, condition: str = "true", version: int | None = None) -> pa.Table:
    """By SQL, since the default engine of `to_pyarrow_table` cannot read column mapping."""
    query = QueryBuilder().register("t", DeltaTable(folder, version=version))
    return pa.table(query.execute(f"SELECT * FROM t WHERE {condition}").read_all())


def read_delta_with_duckdb(folder: Path) -> pa.Table:
    with open_duckdb("delta") as duck:
        return duck.execute("SELECT * FROM delta_scan(?)", [str(folder)]).to_arrow_table()


def open_paimon(location: str | Path):
    """Through the warehouse, which is how Flink, Spark and Trino find a table."""
    folder = Path(location)
    catalog = CatalogFactory.create({"warehouse": str(folder.parents[1])})
    return catalog.get_table(f"{folder.parent.stem}.{folder.name}")


def read_with_pypaimon(location: str | Path, where: Callable | None = None, tag=None, snapshot=None) -> pa.Table:
    """`where` is given pypaimon's predicate builder."""
    point = {"scan.tag-name": tag, "scan.snapshot-id": snapshot}
    table = open_paimon(location).copy({name: str(value) for name, value in point.items() if value})
    builder = table.new_read_builder()
    if where:
        builder = builder.with_filter(where(builder.new_predicate_builder()))
    return builder.new_read().to_arrow(builder.new_scan().plan().splits())


class PaimonFolder:
    """The metadata of a Paimon table, read as Paimon's specification lays it out."""

    def __init__(self, location: str | Path):
        self.path = Path(location)

    def snapshots(self) -> list[dict]:
        found = (json.loads(path.read_text()) for path in self.path.glob("snapshot/snapshot-*"))
        return sorted(found, key=lambda snapshot: snapshot["id"])

    def tags(self) -> dict[str, dict]:
        return {path.name.removeprefix("tag-"): json.loads(path.read_text()) for path in self.path.glob("tag/*")}

    def records(self, name: str | None) -> list[dict]:
        """Those of a manifest or a manifest list."""
        if name is None:
            return []
        with (self.path / "manifest" / name).open("rb") as file:
            return list(fastavro.reader(file))

    def entries(self, manifest_list: str | None) -> list[dict]:
        return [entry for manifest in self.records(manifest_list) for entry in self.records(manifest["_FILE_NAME"])]

    def file(self, entry: dict) -> Path:
        return self.path / f"bucket-{entry['_BUCKET']}" / entry["_FILE"]["_FILE_NAME"]

    def data_files(self, snapshot: dict | None = None) -> dict[Path, dict]:
        snapshot, files = snapshot or self.snapshots()[-1], {}
        for entry in self.entries(snapshot["baseManifestList"]) + self.entries(snapshot["deltaManifestList"]):
            if entry["_KIND"] == 0:
                files[self.file(entry)] = entry
            else:
                del files[self.file(entry)]
        return files

    def changelog_files(self, snapshot: dict) -> dict[Path, dict]:
        return {self.file(entry): entry for entry in self.entries(snapshot.get("changelogManifestList"))}

    def needed_files(self) -> set[Path]:
        """The manifests, data and changelogs that some snapshot or tag refers to."""
        needed = set()
        for snapshot in [*self.snapshots(), *self.tags().values()]:
            lists = [name for field, name in snapshot.items() if field.endswith("ManifestList") and name]
            manifests = [manifest["_FILE_NAME"] for name in lists for manifest in self.records(name)]
            needed |= {self.path / "manifest" / name for name in lists + manifests}
            needed |= {*self.data_files(snapshot), *self.changelog_files(snapshot)}
        return needed

    def stored_files(self) -> set[Path]:
        return {*self.path.glob("manifest/*"), *self.path.glob("bucket-*/*")}
