"""The pages of tables, and of one key's history, in Chromium."""

from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import pytest
from selenium.webdriver import Keys

from browsing import DESKTOP_PIXELS, PHONE_PIXELS, Office, sign_in
from harness import Server, asofdb

NEVER = ["The table has never had this key."]
START = datetime.now(UTC).replace(microsecond=0) - timedelta(days=400)
LEVELS = {timedelta(0): 10, timedelta(days=100): 90, timedelta(days=100, minutes=3): 10, timedelta(days=300): 20}


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    """Its past has a spike of three minutes in the north, and 203 changes in the south."""
    folder = tmp_path_factory.mktemp("tables")
    lines = [f"north,{level},{(START + after).isoformat()}\n" for after, level in LEVELS.items()]
    lines += [f"south,{level},{(START + timedelta(hours=level)).isoformat()}\n" for level in range(1, 204)]
    (folder / "readings.csv").write_text("tank,level,at\n" + "".join(lines))
    asofdb("import", "--data", folder / "data", f"readings:at={folder / 'readings.csv'}")
    with Server(folder / "data") as server:
        office = Office(server.start())
        office.db.run("CREATE STATE TABLE tanks PRIMARY KEY (tank) AS SELECT tank, level FROM readings")
        yield office


@pytest.fixture
def admin(browser, office):
    cookie = sign_in(office.server, office.server.token)[0].partition("=")[2]
    browser.driver.execute_cdp_cmd("Network.setCookie", {"name": "asofdb_page", "value": cookie, "url": browser.site})
    return browser


def keyed(office, table: str, kind: str, *rows: str) -> None:
    office.db.run(
        f"CREATE TABLE {table}_set (id {kind}, level INT)",
        f'CREATE STATE TABLE "{table}" PRIMARY KEY (id) AS SELECT * FROM {table}_set',
        *(f"INSERT INTO {table}_set VALUES ({row})" for row in rows),
    )


def show(browser, key: str) -> list[str]:
    browser.fill("key.id", key)
    browser.click("#history button")
    return timeline(browser)


def timeline(browser) -> list[str]:
    return browser.texts("#history li .lead, #history .empty, #history [role=alert]")


def test_tables_are_found_by_words_of_names_meanings_and_columns(admin, office):
    office.db.run(
        "COMMENT ON TABLE balance IS 'What each buyer has yet to pay.'",
        "COMMENT ON COLUMN invoices.amount IS 'In kroner, with tax.'",
        "CREATE PROPOSAL KIND release",
    )
    admin.open("/tables")
    assert "release" not in " ".join(admin.texts("td:first-child"))
    for words, found in {
        "PAY buyer": ["balance"],
        "kroner": ["invoices"],
        "owed balance": ["balance"],
        "%": [],
    }.items():
        admin.search(search=words)
        assert admin.texts("td a") == found, words


def test_lineage_is_followed_both_ways(admin, office):
    office.db.run("CREATE SCHEMA sales", 'CREATE VIEW sales."Owed, in all" AS SELECT sum(owed) AS owed FROM balance')
    admin.open("/table?name=invoices")
    admin.follow("balance")
    admin.follow('sales."Owed, in all"')
    assert (admin.facts()["Derived from"], admin.facts()["Registers"]) == ("balance", "invoices")
    admin.follow("invoices")
    assert admin.texts("h1") == ["invoices register"]


def test_the_last_change_is_told_apart_from_the_last_commit_and_the_files(admin, office):
    keyed(office, "steady", "INT", "1, 5")
    changed = office.db.head()
    office.db.run(*["INSERT INTO steady_set VALUES (1, 5)"] * 2)
    times = dict(office.db.rows("SELECT commit, committed_at FROM system.commits"))
    when = {commit: f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" for commit, time in times.items()}
    admin.open("/table?name=steady")
    facts = admin.facts()
    assert facts["Last changed"] == f"{when[changed]}, in commit {changed}"
    assert facts["Last commit"] == f"{when[changed + 2]}, in commit {changed + 2}"
    assert "freshness" in facts["Files"]
    office.db.run("ALTER TABLE steady_set ADD COLUMN remark VARCHAR")
    admin.open("/table?name=steady_set")
    assert admin.facts()["Last changed"].endswith(f"in commit {changed + 2}")
    admin.open("/tables?search=readings")
    assert admin.texts("td time") == [f"{START + max(LEVELS):%Y-%m-%d %H:%M:%S} UTC"]


def test_the_merge_rule_and_skipped_events_are_shown(admin, office):
    admin.open("/table?name=balance")
    assert admin.facts()["Merge rule"] == "aggregation: owed by sum."
    assert (admin.facts()["Horizon"], admin.texts("#skipped")) == ("None. All of its history is kept.", [])
    office.db.run(
        "CREATE TABLE typed (id INT, qty VARCHAR, version INT)",
        """CREATE STATE TABLE parsed PRIMARY KEY (id) WITH ('sequence.field' = 'version')
           AS SELECT id, CAST(qty AS INT) AS qty, version FROM typed""",
        "INSERT INTO typed VALUES (1, '7', 1), (2, 'a dozen', 1)",
    )
    commit = office.db.head()
    assert office.db.value("SELECT count(*) FROM system.skipped") == 1
    admin.open("/table?name=parsed")
    rule = "deduplicate: the last record of a key replaces its row. sequence.field = version"
    assert admin.facts()["Merge rule"] == rule
    *event, error = admin.texts("#skipped td")
    assert (event, "a dozen" in error) == (["typed", str(commit), "1"], True)
    assert "could not process" in admin.texts("#stalled")[0]
    admin.open("/tables?search=parsed")
    assert admin.texts("td:first-child") == ["parsed stalled"]


@pytest.mark.parametrize("width", [DESKTOP_PIXELS, PHONE_PIXELS])
def test_a_struct_or_a_long_name_leaves_the_meanings_in_view(admin, office, width):
    table, column = "long_" * 24 + str(width), "wide_" * 20
    members = ", ".join(f"member_{number} VARCHAR" for number in range(8))
    office.db.run(
        f"CREATE TABLE {table} ({column} STRUCT<{members}>)",
        f"COMMENT ON TABLE {table} IS 'Of the table.'",
        f"COMMENT ON COLUMN {table}.{column} IS 'Of the column.'",
    )
    admin.resize(width)
    for path, meaning in ((f"/tables?search={table}", "Of the table."), (f"/table?name={table}", "Of the column.")):
        admin.open(path)
        assert admin.texts(".meaning")[0] == meaning
        assert admin.is_in_sight("tr:first-child .meaning")
        assert admin.boxes(".meaning")[0]["width"] > 200


@pytest.mark.parametrize(
    ("table", "kind", "key", "other", "typed"),
    [
        ("by_flag", "BOOLEAN", "false", "true", "false"),
        ("by_bytes", "VARBINARY", "decode('00ff', 'hex')", "decode('30306666', 'hex')", r"\x00ff"),
        ("by_nothing", "VARCHAR", "''", "' '", ""),
        ("by_lines", "VARCHAR", "'\none\ntwo'", "'onetwo'", "\none\ntwo"),
        ("by_returns", "VARCHAR", "'one' || chr(13) || chr(10) || 'two'", "'one two'", "one\ntwo"),
        ("by_price", "DECIMAL(5,2)", "1.50", "1.51", "1.500"),
        (
            "by_moment",
            "TIMESTAMPTZ",
            "'2026-07-01 10:00:00.25Z'",
            "'2026-07-01 10:00Z'",
            "2026-07-01 12:00:00.25+02:00",
        ),
        ("by_uuid", "UUID", f"'{'a' * 32}'", f"'{'b' * 32}'", "A" * 32),
        ("table", "INT", "-7", "7", "-7"),
    ],
    ids=lambda value: value if value.startswith(("by_", "table")) else "",
)
def test_a_key_opens_by_its_link_and_as_it_is_typed(admin, office, table, kind, key, other, typed):
    keyed(office, table, kind, f"{key}, 1", f"{key}, 2")
    history = ["level 1 → 2", "Created level 1"]
    admin.open(f"/table?name={table}")
    admin.click("#keys a")
    assert timeline(admin) == history
    office.db.run(f"INSERT INTO {table}_set VALUES ({other}, 9)")
    admin.open(f"/table?name={table}")
    assert show(admin, typed) == history
    admin.click("#history li:last-child a")
    assert admin.texts("td")[1:] == ["1"]


def test_a_value_that_would_be_rounded_is_another_key(admin, office):
    keyed(office, "prices", "DECIMAL(5,2)", "1.50, 1")
    keyed(office, "counts", "INT", "2, 1")
    admin.open("/table?name=prices")
    assert [show(admin, key) for key in ("1.504", "1.495", "1.5")] == [NEVER, NEVER, ["Created level 1"]]
    assert show(admin, "1504e-3") == ["id is a number in plain digits, and '1504e-3' is not."]
    admin.open("/table?name=counts")
    assert [show(admin, key) for key in ("2.4", "9" * 30, "9" * 12)] == [NEVER] * 3


def test_a_table_named_by_a_keyword_is_queried_and_a_null_key_opens(admin, office):
    office.db.run(
        'CREATE TABLE "order" ("group" VARCHAR)',
        'CREATE MATERIALIZED VIEW "select" AS SELECT "group", count(*) AS n FROM "order" GROUP BY 1',
        'INSERT INTO "order" VALUES (NULL)',
    )
    admin.open("/table?name=select")
    admin.click("#keys a")
    assert timeline(admin) == ["Created n 1"]
    admin.find("[name='null.group']").click()
    admin.leave_by(lambda: admin.find("[name='key.group']").send_keys("NULL", Keys.ENTER))
    assert timeline(admin) == NEVER
    admin.follow("Query it")
    assert admin.texts("td") == ["NULL", "1"]


def test_the_plot_is_drawn_by_time(admin):
    admin.open("/table?name=tanks&key.tank=north")
    [plot] = admin.boxes(".plot svg")
    shares = [box["width"] / plot["width"] for box in admin.boxes(".held")]
    assert shares == pytest.approx([0.25, 0, 0.5, 0.25], abs=0.01)
    labelled = [datetime.fromisoformat(text).date() - START.date() for text in admin.texts(".when")]
    assert [span.days for span in labelled] == pytest.approx([0, 100, 200, 300, 400], abs=1)
    admin.click("#span")
    assert admin.texts(".when")[-1] == f"{START + max(LEVELS):%Y-%m-%d}"
    admin.click("#history li:nth-child(3) a")
    assert admin.texts("td") == ["north", "90"]


def test_a_time_on_the_timeline_gives_its_own_value(admin, office):
    keyed(office, "quick", "INT", "1, 10", "1, 20", "1, 30")
    admin.move_to("America/St_Johns")
    admin.open("/sql")
    admin.open("/table?name=quick&key.id=1")
    times = admin.texts("#history time")
    admin.click("#history li:nth-child(2) a")
    assert admin.texts("td") == ["1", "20"]
    assert admin.query(f"AS OF '{times[1]}' SELECT level FROM quick") == ["20"]
    assert [admin.query("SELECT level FROM quick", version=time) for time in times] == [["30"], ["20"], ["10"]]


def test_earlier_changes_can_be_reached(admin, office):
    admin.open("/table?" + urlencode({"name": "tanks", "key.tank": "south"}))
    assert (len(timeline(admin)), timeline(admin)[-1]) == (200, "level 3 → 4")
    admin.click("#earlier")
    assert (timeline(admin), admin.texts("#earlier")) == (["level 2 → 3", "level 1 → 2", "Created level 1"], [])


def test_after_retention_the_oldest_version_is_not_called_created(admin, office):
    keyed(office, "kept", "INT", "1, 10", "1, 20", "2, 1")
    [(_, horizon, _)] = office.db.rows("CALL system.retire_history('kept_set', now())")
    office.db.run("INSERT INTO kept_set VALUES (1, 30), (3, 5)")
    admin.open("/table?name=kept&key.id=1")
    assert admin.facts()["Horizon"].endswith(f"in commit {horizon}. What came before was retired.")
    assert timeline(admin) == ["level 20 → 30", "Oldest version kept level 20"]
    assert show(admin, "3") == ["Created level 5"]
    show(admin, "1")
    admin.click("#history li:last-child a")
    assert admin.texts("td") == ["1", "20"]


def test_a_link_gives_its_own_value_after_a_rename(admin, office):
    keyed(office, "tariff", "INT", "1, 1", "1, 2")
    office.db.run(
        "CREATE STATE TABLE tariff_new PRIMARY KEY (id) AS SELECT id, level * 100 AS level FROM tariff_set",
        "ALTER TABLE tariff RENAME TO tariff_old",
        "ALTER TABLE tariff_new RENAME TO tariff",
        "INSERT INTO tariff_set VALUES (1, 3)",
    )
    for place, level in enumerate(["300", "200", "100"], 1):
        admin.open("/table?name=tariff&key.id=1")
        admin.click(f"#history li:nth-child({place}) a")
        assert admin.texts("td") == ["1", level]


def test_entries_of_an_earlier_definition_show_no_column_that_it_lacked(admin, office):
    keyed(office, "regauged", "INT", "1, 1", "1, 2")
    office.db.run(
        "CREATE OR REPLACE STATE TABLE regauged PRIMARY KEY (id) AS SELECT id, level * 10 AS depth FROM regauged_set",
        "INSERT INTO regauged_set VALUES (1, 3)",
    )
    admin.open("/table?name=regauged&key.id=1")
    other = "The table had other columns then."
    assert timeline(admin) == ["depth 20 → 30", "depth 20", other, f"Created {other}"]
    admin.click("#history li:last-child a")
    assert admin.texts("td") == ["1", "1"]


def test_a_row_that_a_policy_hides_for_a_time_has_a_gap(browser, office):
    keyed(office, "guarded", "INT", "1, 5", "1, 77772", "1, 9", "1, 8", "2, 77773")
    office.db.run("GRANT SELECT ON guarded TO anna", "CREATE POLICY low ON guarded USING (level < 100)")
    browser.sign_in(office.anna, "/table?name=guarded&key.id=1")
    hidden = "Hidden from you by a policy"
    assert timeline(browser) == ["level 9 → 8", "No longer hidden level 9", hidden, "Created level 5"]
    first, second, _ = browser.boxes(".held")
    assert first["right"] < second["left"]
    assert show(browser, "2") == show(browser, "3") == ["You can see no version of this key."]
