"""The evidence on a proposal's page, in Chromium."""

import pytest

from browsing import DESKTOP_PIXELS, PHONE_PIXELS, Office
from harness import Server

PAPER_PIXELS = 700


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("evidence") / "data") as server:
        office = Office(server.start())
        office.db.run("GRANT SELECT ON SCHEMA public TO scout")
        yield office


def state(office, table: str, key: str, columns: str, rows: str):
    """Makes a state table, and gives a function that writes to it. A row whose last value is -1 is removed."""
    last = columns.split(", ")[-1].split()[0]
    office.db.run(
        f"CREATE TABLE {table}_set ({columns})",
        f"""CREATE STATE TABLE {table} PRIMARY KEY ({key}) WITH ('rowkind.field' = '_kind')
            AS SELECT *, CASE WHEN {last} = -1 THEN '-D' ELSE '+U' END AS _kind FROM {table}_set""",
        f"INSERT INTO {table}_set {rows}",
    )
    return lambda rows: office.db.run(f"INSERT INTO {table}_set {rows}")


def rows(browser, within: str = "") -> list[str]:
    return browser.texts(f"{within} tbody tr")


def test_rows_are_paired_by_their_key(browser, office):
    write = state(office, "bins", "site, bin", "site VARCHAR, bin INT, qty INT", "VALUES ('n', 1, 10), ('n', 2, 20)")
    proposal = office.cite(
        "SELECT * FROM bins",
        "SELECT qty, bin, site FROM bins",
        "SELECT upper(site) AS place, bin + 0 AS number, qty FROM bins",
        "SELECT site, qty FROM bins",
        "SELECT sum(qty) AS total FROM bins",
    )
    write("VALUES ('n', 1, -1), ('n', 2, 25)")
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    assert rows(browser, "#read-1") == ["changed n 2 20 → 25", "gone n 1 10"]
    assert browser.texts("#read-1 .checked")[0].startswith("Rows are paired by their key, site and bin.")
    assert rows(browser, "#read-2") == ["changed 2 n 20 → 25", "gone 1 n 10"]
    assert rows(browser, "#read-3") == ["changed N 2 20 → 25", "gone N 1 10"]
    assert sorted(rows(browser, "#read-4")) == ["gone n 10", "gone n 20", "new n 25"]
    assert rows(browser, "#read-5") == ["changed 30 → 25"]


def test_the_twelfth_read_and_a_late_column_come_first(browser, office):
    names = [f"a_column_with_a_wide_name_{number}" for number in range(1, 8)]
    columns = ", ".join(f"{name} INT" for name in ["id", *names])
    write = state(office, "wide", "id", columns, "VALUES (1, 1, 2, 3, 4, 5, 6, 7)")
    quiet = [f"SELECT id + {number} AS n FROM wide" for number in range(11)]
    proposal = office.cite(*quiet, "SELECT * FROM wide")
    write("VALUES (1, 1, 2, 3, 4, 5, 6, 70)")
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    assert browser.texts("#changes h2") == ["1 of its 12 reads has changed since it was read"]
    assert browser.texts("#changes li") == [f"Read 12: 1 row changed in {names[-1]}."]
    assert browser.texts("article > .lead strong")[:2] == ["Read 12", "Read 1"]
    assert browser.texts("#read-12 thead th")[:3] == ["Row", "id", names[-1]]
    for width in (PHONE_PIXELS, DESKTOP_PIXELS):
        browser.resize(width)
        browser.open("/")
        browser.open(f"/proposals/{proposal}")
        assert browser.is_in_sight("#changes")
        browser.find("#changes a").click()
        assert browser.is_in_sight("del, ins")
    browser.click("#more-reads li:last-child a")
    assert (browser.texts("h1"), rows(browser)) == (["Read 11 of 12 unchanged"], ["11"])


def test_row_11999_is_found_and_every_row_can_be_reached(browser, office):
    write = state(office, "many", "id", "id BIGINT, qty BIGINT", "SELECT value, 1 FROM generate_series(1, 12000)")
    proposal = office.cite("SELECT * FROM many ORDER BY id")
    write("VALUES (11999, 2)")
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    assert browser.texts("#changes li") == ["Read 1: 1 row changed in qty, 11999 unchanged."]
    assert rows(browser)[:2] == ["changed 11999 1 → 2", "unchanged 1 1"]
    browser.follow("11999 unchanged rows")
    assert browser.texts("#place") == ["1 to 500 of 11999"]
    browser.click("#last-page")
    assert (len(rows(browser)), rows(browser)[-2:]) == (499, ["unchanged 11998 1", "unchanged 12000 1"])
    browser.follow("the rows that were sent")
    assert browser.texts("[role=status]")[0].startswith("Rows 1 to 500 of more than 500")


def test_two_rows_that_grew_to_152_are_both_shown(browser, office):
    write = state(office, "grown", "id", "id BIGINT, qty BIGINT", "VALUES (901, 5), (902, 6)")
    proposal = office.cite("SELECT * FROM grown ORDER BY id")
    write("SELECT value, 1 FROM generate_series(1, 150)")
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    [counts] = browser.texts(".counts")
    assert counts.startswith("The agent was sent 2 rows at commit")
    assert counts.endswith("Now the read gives 152 rows. 150 rows new, 2 unchanged.")
    assert rows(browser)[-2:] == ["unchanged 901 5", "unchanged 902 6"]
    browser.follow("150 new rows")
    assert rows(browser) == [f"new {number} 1" for number in range(1, 151)]


def test_a_change_that_plain_text_would_hide_is_shown(browser, office):
    columns = "id INT, tags VARCHAR[], word VARCHAR, at TIMESTAMPTZ, n INT"
    write = state(office, "alike", "id", columns, "VALUES (1, ['a, b'], NULL, '2026-07-01 10:00Z', 0)")
    proposal = office.cite("SELECT * FROM alike")
    write("VALUES (1, ['a', 'b'], 'NULL', '2026-07-01 10:00Z', 0)")
    browser.move_to("Europe/Oslo")
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    assert browser.texts("#changes li") == ["Read 1: 1 row changed in tags and word."]
    assert browser.texts("td")[1] == "['a, b'] → ['a', 'b']"
    assert browser.texts("del .null, ins .quoted") == ["NULL", "NULL"]


def test_a_decided_proposal_shows_how_things_stood_at_the_decision(browser, office):
    moved, still = office.customer(), office.customer()
    proposal = office.cite(*(f"SELECT * FROM balance WHERE customer = '{own}'" for own in (still, moved)))
    office.bill(moved, 25)
    office.db.rows("CALL system.approve(?, accept_changed => true)", (proposal,))
    office.bill(moved, 1000)
    office.bill(still, 1000)
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    assert browser.texts("#changes h2") == ["1 of its 2 reads had changed before the decision"]
    assert browser.texts("article .badge") == ["changed before the decision", "unchanged at the decision"]
    assert rows(browser) == [f"changed {moved} 100.00 → 125.00", f"{still} 100.00"]
    assert browser.texts("article .notice") == []
    # Today's rows are not for one who could only decide.
    browser.follow("Compare with now")
    assert (browser.texts("ins"), len(browser.texts("article .notice"))) == ([], 2)
    assert "SELECT" not in " ".join(browser.texts("article .notice"))
    browser.reset()
    browser.sign_in(office.server.token, f"/proposals/{proposal}?now=1")
    assert browser.texts("ins") == ["1100.00", "1125.00"]


def test_an_erasure_is_told_as_one(browser, office):
    office.db.run("CREATE TABLE people (who VARCHAR)", "INSERT INTO people VALUES ('ann'), ('bo')")
    proposal = office.cite("SELECT who FROM people", "SELECT who FROM people WHERE who = 'ann'")
    office.db.rows("CALL system.erase('people', 'who = ''ann''', 'asked')")
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    assert browser.texts("#changes li") == [f"Read {read}: an erasure has reached it." for read in (1, 2)]
    assert (browser.texts("article .badge"), rows(browser)) == (["1 of 2 rows erased", "erased"], ["bo"])
    assert browser.texts("#read-2 .notice") == ["An erasure has taken its rows."]


def test_an_erasure_hides_no_change_of_the_other_rows(browser, office):
    write = state(office, "owing", "who", "who VARCHAR, owed INT", "VALUES ('cy', 1), ('di', 2)")
    waiting, decided = (office.cite("SELECT who, owed FROM owing") for _ in range(2))
    write("VALUES ('di', 99000)")
    office.db.rows("CALL system.reject(?)", (decided,))
    office.db.rows("CALL system.erase('owing_set', ?, 'asked')", ("who = 'cy'",))
    browser.sign_in(office.anna)
    for proposal in (waiting, decided):
        browser.open(f"/proposals/{proposal}")
        assert browser.texts("#changes li") == ["Read 1: an erasure has reached it. 1 row changed in owed."]
        assert (browser.texts("del"), browser.texts("ins"), len(rows(browser))) == (["2"], ["99000"], 1)


def test_a_column_that_was_added_since_is_told_from_null(browser, office):
    office.db.run("CREATE TABLE widened (id INT)", "INSERT INTO widened VALUES (1)")
    proposal = office.cite("SELECT * EXCLUDE (_commit, _seq, _recorded_at) FROM widened")
    office.db.run("ALTER TABLE widened ADD COLUMN extra INT")
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    assert rows(browser) == ["changed no such column → NULL 1"]


def test_printing_cuts_nothing_off(browser, office):
    write = state(office, "printed", "id", "id BIGINT, qty BIGINT", "SELECT value, 1 FROM generate_series(1, 60)")
    wide = ", ".join(f"'{'value' * 6}' AS column_{number}" for number in range(30))
    tall = "SELECT id, qty, repeat('word', 90) AS text" + "\n" * 60 + "FROM printed"
    small = [f"SELECT {number} AS n FROM printed WHERE id = 1" for number in range(9)]
    proposal = office.cite(f"SELECT id, {wide}, qty FROM printed WHERE id < 3", tall, *small)
    write("VALUES (1, 2)")
    office.db.rows("CALL system.reject(?)", (proposal,))
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    assert "Not every row is on this page" in browser.texts("#abridged")[0]
    browser.follow("Show everything, as for printing")
    assert (len(browser.texts("article")), len(rows(browser, "#read-2")), browser.texts("#abridged")) == (11, 60, [])
    cut_off = """return [...document.querySelectorAll('main *')].filter(own =>
        own.getBoundingClientRect().right > document.documentElement.clientWidth + 1
        || (getComputedStyle(own).overflow !== 'visible' && own.scrollHeight > own.clientHeight + 1)).length"""
    browser.resize(PAPER_PIXELS)
    assert browser.driver.execute_script(cut_off) > 0
    browser.set_medium("print")
    assert browser.driver.execute_script(cut_off) == 0


def test_the_page_says_only_what_was_checked(browser, office):
    office.customer()
    proposal = office.cite("SELECT 99000 AS open FROM balance LIMIT 1", "SELECT random() AS open FROM balance LIMIT 1")
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    assert "verified" not in browser.texts("main")[0].lower()
    assert browser.texts("#read-1 .checked")[0].endswith(
        "this SQL gives the rows that were sent. Nothing checks that it asks the right question."
    )
    assert "does not give the rows that were sent" in browser.texts("#read-2 .checked")[0]
    assert "other rows when run again" in browser.texts("#read-2 .badge")
