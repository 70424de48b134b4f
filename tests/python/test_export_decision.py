"""A decision as one file, and its check without a database."""

import io
import json
import tarfile
import zipfile
from random import Random

import pyarrow as pa
import pytest
from blake3 import blake3

from harness import ROOT, Server, asofdb
from team import HOLD, propose, refusal, status_after
from traces import traces


@pytest.fixture
def decided(team):
    db = team.db
    db.run(HOLD, "INSERT INTO sales VALUES (4, 'north', '<script>zz-her</script>', 5)")
    agent = team.add("AGENT scout VERSION '1.4'", "SELECT ON latest", "PROPOSE ON PROPOSAL 'hold'")
    anna = team.add("PERSON anna", "APPROVE ON PROPOSAL 'hold'", "SELECT ON latest")
    propose(agent, "SELECT note FROM latest WHERE id = 2", amount=7)
    north = "SELECT id, note, amount FROM latest WHERE region = 'north' ORDER BY id"
    number = propose(agent, north, "SELECT count(*) AS n FROM latest")
    db.run("INSERT INTO sales VALUES (1, 'north', '11', 12)")
    assert status_after(anna, f"approve({number}, note => 'seen', accept_changed => true)") == "approved"
    db.run("INSERT INTO sales VALUES (1, 'north', 'zz-afterwards', 13)")
    return number


def export(team, number: int, folder) -> tuple:
    path = folder / "decision.zip"
    asofdb("export-decision", str(number), "-o", path, "--url", team.server.url, "--token", team.tokens["anna"])
    with zipfile.ZipFile(path) as archive:
        return path, {name: archive.read(name) for name in archive.namelist()}


def amounts(files: dict[str, bytes], name: str) -> list[int]:
    return [json.loads(line)["amount"] for line in files[name].splitlines()]


def sealed(files: dict[str, bytes]) -> bytes:
    """As one would pack it who knows the format."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.comment = b"0" * 64
        for name, contents in files.items():
            archive.writestr(name, contents)
    return packed.getvalue()[:-64] + blake3(packed.getvalue()[:-64]).hexdigest().encode()


def test_it_has_the_rows_and_the_hashes_and_nothing_else(team, decided, tmp_path):
    path, files = export(team, decided, tmp_path)
    assert (amounts(files, "read-1-seen.jsonl"), amounts(files, "read-1-at-decision.jsonl")) == ([10, 5], [12, 5])
    assert files["read-2-seen.jsonl"] == files["read-2-at-decision.jsonl"] == b'{"n":4}\n'
    page = files["decision.html"].decode()
    assert all(text in page for text in ("anna", "seen", "1.4", "&lt;script&gt;zz-her", "carried it out"))
    for other in ("zz-hidden", "zz-far", "zz-afterwards", "id = 2", team.tokens["scout"], team.server.token):
        assert not any(other.encode() in contents for contents in files.values()), other
    commits = f"SELECT unnest([proposed_commit, closed_commit]) FROM system.inbox WHERE proposal_id = {decided}"
    hashes = team.db.rows(
        f"SELECT commit || ':' || hash FROM system.commits WHERE commit IN ({commits}) ORDER BY commit"
    )
    assert team.db.rows("SELECT principal FROM system.access_log WHERE event = 'export'") == [("anna",)]
    assert "nobody has decided" in refusal(team.db, "CALL system.export_decision(1)")
    assert "needs AUDIT" in refusal(team.connect("scout"), f"CALL system.export_decision({decided})")
    team.server.stop()

    assert asofdb("verify", "--bundle", path, cwd=tmp_path).stdout.split() == [own for (own,) in hashes]
    asofdb("verify", "--bundle", path, "--expect", hashes[1][0])
    wrong = hashes[1][0].partition(":")[0] + ":" + "0" * 64
    assert "not of that database" in asofdb("verify", "--bundle", path, "--expect", wrong, status=1).stderr


def test_any_change_is_found(team, decided, tmp_path):
    path, files = export(team, decided, tmp_path)
    whole, random = path.read_bytes(), Random(1)

    def problem(contents: bytes) -> str:
        path.write_bytes(contents)
        return asofdb("verify", "--bundle", path, status=1).stderr

    for place in [0, 10, len(whole) - 70, len(whole) - 1, *random.sample(range(len(whole)), 12)]:
        assert "changed" in problem(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    assert all("changed" in problem(other) for other in (b"", whole[:-1], whole + b"\n"))

    path.write_bytes(sealed(files))
    asofdb("verify", "--bundle", path)
    for name, contents in files.items():
        assert "changed" in problem(sealed({own: files[own] for own in files if own != name})), name
        if not name.endswith(".arrows"):
            assert "changed" in problem(sealed(files | {name: contents.replace(b"1", b"2").replace(b"4", b"5")})), name
            continue
        table = pa.ipc.open_stream(contents).read_all()
        forged = table.set_column(0, table.field(0), pa.array([99] * len(table)))
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), forged.schema) as writer:
            writer.write_table(forged)
        assert "does not have the rows" in problem(sealed(files | {name: sink.getvalue().to_pybytes()}))
    assert "extra.txt" in problem(sealed(files | {"extra.txt": b"Pay him."}))
    proof = json.loads(files["proof/commits.json"])
    del next(chunk for chunk in proof["commits"][1]["chunks"] if chunk["table"] == -2)["salt"]
    assert "leaves out rows" in problem(sealed(files | {"proof/commits.json": json.dumps(proof).encode()}))


def test_an_erasure_reaches_the_rows_at_the_decision(team, decided, tmp_path):
    team.db.run("CALL system.erase('sales', 'id = 4', 'asked')")
    assert traces(team.server.data, "zz-her") == []
    team.restart()
    path, files = export(team, decided, tmp_path)
    assert (amounts(files, "read-1-seen.jsonl"), amounts(files, "read-1-at-decision.jsonl")) == ([10], [12])
    assert b"An erasure has reached this read" in files["decision.html"]
    assert not any(b"zz-her" in contents for contents in files.values())
    known = {own for (own,) in team.db.rows("SELECT commit || ':' || hash FROM system.commits")}
    assert set(asofdb("verify", "--bundle", path).stdout.split()) < known
    asofdb("verify", "--data", team.server.data)


def test_a_decision_of_the_first_format(data, tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.gz") as archive:
        archive.extractall(data.parent, filter="data")
    with Server(data) as server:
        decided = server.start().connect().rows("SELECT DISTINCT proposal_id FROM system.decisions")
        assert decided
        for (number,) in decided:
            asofdb("export-decision", str(number), "--data", data, cwd=tmp_path)
            assert f"proposal {number}." in asofdb("verify", "--bundle", tmp_path / f"decision-{number}.zip").stderr


def test_floats_that_json_has_no_number_for(team, tmp_path):
    agent, anna = team.add("AGENT scout", "SELECT ON sales"), team.add("PERSON anna", "APPROVE ON PROPOSAL 'fix'")
    sql = "SELECT 'NaN'::DOUBLE AS a, ['-Infinity'::REAL, 0.5::REAL] AS b FROM sales WHERE id = 1"
    number = propose(agent, sql, kind="fix")
    anna.rows(f"CALL system.reject({number})")
    assert json.loads(export(team, number, tmp_path)[1]["read-1-seen.jsonl"]) == {"a": "NaN", "b": ["-Infinity", 0.5]}
