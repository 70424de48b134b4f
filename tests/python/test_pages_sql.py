"""The page for queries, in Chromium."""

import csv
import socket
import time
from datetime import UTC, date, datetime, timedelta
from urllib.parse import urlencode

import openpyxl
import pytest
from selenium.common import WebDriverException

from browsing import HEIGHT_PIXELS, PHONE_PIXELS, Browser, Office, send, sign_in, start_chromium
from harness import DEADLINE_SECONDS, Server, wait_until

ENDLESS = "SELECT count(*) AS n FROM generate_series(1, 9000000000000) WHERE value % 7 = 9"
IDLE_SECONDS = 1


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("sql") / "data") as server:
        office = Office(server.start())
        office.db.run("GRANT SELECT ON SCHEMA public TO anna")
        yield office


def status(browser) -> str:
    return browser.texts("[role=status]")[0]


def link(browser, selector: str) -> str:
    return browser.find(selector).get_attribute("href").removeprefix(browser.site)


def test_a_shared_link_fills_the_box_and_runs_only_when_asked(browser, office):
    customer = office.customer()
    sql = f"\nSELECT owed -- & more\nFROM balance WHERE customer = '{customer}'"
    browser.sign_in(office.server.token, "/sql")
    assert browser.query(sql) == ["100.00"]
    own = browser.driver.current_url.removeprefix(browser.site)
    links = {link(browser, "#share-query"): "101.00", link(browser, "#share-rows"): "100.00", own: "101.00"}
    office.bill(customer, 1)
    browser.reset()
    browser.sign_in(office.anna)
    for address, owed in links.items():
        browser.open(address)
        assert (browser.value("sql"), browser.texts("td")) == (sql, [])
        browser.click(".primary")
        assert browser.texts("td") == [owed]


def test_the_seal_of_one_query_runs_no_other(office):
    cookie, csrf = sign_in(office.server, office.anna)
    address = send(office.server, "/sql", {"sql": "SELECT 6 * 7", "csrf": csrf}, cookie=cookie).headers["location"]
    assert "<bdi>42</bdi>" in send(office.server, address, cookie=cookie).text
    for forged in (address.replace("+7&", "+8&"), address + "&version=1", address.partition("&run")[0] + "&run=1"):
        assert forged != address
        page = send(office.server, forged, cookie=cookie, sec_fetch_site="same-origin").text
        assert ("A link filled this in" in page, "<td" in page) == (True, False)
    form = {"sql": "SELECT 1", "format": "csv"}
    assert send(office.server, "/sql/download", form, cookie=cookie).status == 403
    assert send(office.server, f"/sql/download?{urlencode(form)}", cookie=cookie).status == 405


def test_back_and_reload_show_the_query_with_its_answer(browser, office):
    browser.sign_in(office.anna, "/sql")
    for number in (1, 2):
        browser.find("[name=sql]").clear()
        browser.find("[name=sql]").send_keys(f"SELECT {number}")
        browser.click(".primary")
    for move, number in ((browser.driver.back, 1), (browser.driver.refresh, 1), (browser.driver.forward, 2)):
        move()
        assert browser.texts("td") == [str(number)]
        wait_until(lambda own=number: browser.value("sql") == f"SELECT {own}", "the box has its own query")


def test_times_are_in_the_readers_zone_and_a_link_keeps_it(browser, office):
    browser.move_to("Asia/Tokyo")
    browser.sign_in(office.anna, "/sql")
    assert browser.value("zone") == "Asia/Tokyo"
    assert browser.query("SELECT TIMESTAMPTZ '2026-07-01 20:00Z'") == ["2026-07-02T05:00:00+09:00"]
    shared = link(browser, "#share-query")
    browser.query("SELECT * FROM balance", time="2001-02-03T09:14")
    assert "2001-02-03 00:14:00+00:00 is before" in browser.texts("[role=alert]")[0]
    browser.reset()
    browser.sign_in(office.anna, shared)
    browser.click(".primary")
    assert browser.texts("td") == ["2026-07-02T05:00:00+09:00"]
    browser.fill("zone", "Mars/Olympus")
    browser.click(".primary")
    assert "is not a time zone" in browser.texts("[role=alert]")[0]


def test_pages_are_of_one_moment_and_need_no_scripts(browser, office):
    office.db.run("CREATE TABLE numbers AS SELECT value AS n FROM generate_series(1, 1200)")
    commit = office.db.head()
    browser.allow_scripts(False)
    browser.sign_in(office.anna, "/sql")
    seen = browser.query("SELECT n FROM numbers ORDER BY n")
    office.db.run("INSERT INTO numbers VALUES (0)")
    for _ in range(2):
        browser.click("#next-page")
        seen += browser.texts("td")
    assert seen == [str(number) for number in range(1, 1201)]
    assert status(browser) == f"Rows 1001 to 1200 of 1200, as of commit {commit}"
    assert browser.texts("#next-page, #unordered") == []
    browser.click("#previous-page")
    assert browser.texts("td")[0] == "501"
    assert browser.query("SELECT n FROM numbers ORDER BY n")[0] == "0"
    browser.query("SELECT n FROM numbers")
    assert "rows can move between pages" in browser.texts("#unordered")[0]


def test_later_pages_keep_the_first_ones_clock(browser, office):
    last = office.db.value("SELECT max(committed_at) FROM system.commits")
    wait_until(lambda: datetime.now(UTC) > last + timedelta(seconds=2), "the last commit is old")
    browser.sign_in(office.anna, "/sql")
    first = datetime.fromisoformat(browser.query("SELECT now() FROM generate_series(1, 501)")[0])
    browser.click("#next-page")
    [later] = browser.texts("td")
    assert last + timedelta(seconds=2) < datetime.fromisoformat(later) <= first


def test_all_rows_are_downloaded_as_they_were_shown(browser, office, tmp_path):
    office.db.run(
        """CREATE TABLE sent AS SELECT value AS n, '=1+1' AS formula, 'Åse, "A"' AS name, DATE '2026-03-01' AS day,
           CAST(1.50 AS DECIMAL(9,2)) AS price FROM generate_series(1, 700)"""
    )
    browser.driver.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    browser.sign_in(office.anna, "/sql")
    coded = "arrow_cast(formula, 'Dictionary(Int32, Utf8)') AS coded"
    browser.query(f"SELECT n, formula, name, day, price, {coded} FROM sent ORDER BY n")
    office.db.run("INSERT INTO sent (n) VALUES (0)")
    for kind in ("csv", "xlsx"):
        browser.find(f"[value={kind}]").click()
        wait_until((tmp_path / f"result.{kind}").exists, "it is downloaded")
    with (tmp_path / "result.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *lines = csv.reader(file)
    assert header == ["n", "formula", "name", "day", "price", "coded"]
    assert lines == [[str(n), "'=1+1", 'Åse, "A"', "2026-03-01", "1.50", "'=1+1"] for n in range(1, 701)]
    sheet = openpyxl.load_workbook(tmp_path / "result.xlsx").active
    day = datetime.combine(date(2026, 3, 1), datetime.min.time())
    assert list(sheet.values) == [tuple(header)] + [(n, "=1+1", 'Åse, "A"', day, 1.5, "=1+1") for n in range(1, 701)]
    assert (sheet["B2"].data_type, sheet["F2"].data_type) == ("s", "s")


def test_times_that_a_zone_makes_hard(browser, office):
    browser.sign_in(office.anna, "/sql")
    browser.fill("zone", "Europe/Berlin")
    times = browser.query("SELECT TIMESTAMPTZ '1850-01-01 00:00Z' AS old, TIMESTAMPTZ '1950-01-01 00:00Z' AS new")
    assert times == ["1850-01-01T00:00:00Z", "1950-01-01T01:00:00+01:00"]
    browser.query("SELECT 1", time="2026-10-25T02:30")
    assert browser.texts("[role=alert]")[0].endswith("The field for an exact time takes one.")


def test_a_download_that_fails_gives_a_page(browser, office):
    browser.sign_in(office.anna, "/sql")
    browser.query("SELECT repeat('x', 40000) AS text")
    browser.click("[value=xlsx]")
    assert "32,767 characters" in browser.texts("[role=alert]")[0]
    assert browser.value("sql") == "SELECT repeat('x', 40000) AS text"


@pytest.mark.parametrize("padding", [0, 70_000])
def test_the_query_survives_signing_in_again(browser, office, padding):
    sql = f"SELECT 'kept' -- {'x' * padding}\nFROM balance LIMIT 1"
    office.customer()
    browser.sign_in(office.anna, "/sql")
    assert browser.query(sql) == ["kept"]
    browser.fill("version", "month end")
    browser.end_sign_in()
    browser.click(".primary")
    assert "so the query was not run" in browser.texts("[role=alert]")[0]
    if padding:
        assert browser.find("textarea[readonly]").get_property("value") == sql
    else:
        browser.give_token(office.anna)
        assert (browser.value("sql"), browser.value("version"), browser.texts("td")) == (sql, "month end", [])


def test_a_slow_query_says_so_outlasts_an_idle_connection_and_is_cancelled(data, tmp_path):
    def running() -> list[tuple]:
        return server.connect().rows("SELECT query_id FROM system.queries WHERE sql = ?", (ENDLESS,))

    def shows(selector: str) -> bool:
        try:
            return bool(browser.boxes(selector)) and browser.boxes(selector)[0]["height"] > 0
        except WebDriverException:
            return False

    def start() -> list[tuple]:
        browser.fill("sql", ENDLESS)
        browser.find(".primary").click()
        wait_until(lambda: shows("#running") and running(), "it is running")
        return running()

    # Otherwise Selenium would wait for the page to end.
    with Server(data) as server, start_chromium(tmp_path / "chromium", "none") as chromium:
        server.start("serve", "--limit", f"connection-idle={IDLE_SECONDS}s")
        browser = Browser(chromium, server.http)
        browser.allow_scripts(False)
        browser.open("/sql")
        wait_until(lambda: shows("[name=token]"), "the page is there")
        browser.give_token(server.token)
        [query] = start()
        # By the time that a later connection is closed as idle, the query's would have been too.
        with socket.create_connection(("127.0.0.1", int(server.http.rpartition(":")[2])), DEADLINE_SECONDS) as idle:
            assert idle.recv(1) == b""
        time.sleep(IDLE_SECONDS)
        assert (running(), browser.texts("#running p")) == ([query], ["Running…"])
        browser.click("[name=cancel]")
        assert (status(browser), browser.value("sql")) == ("The query was cancelled.", ENDLESS)
        wait_until(lambda: not running(), "it has stopped")

        # What a slow query ends with takes the place of the running state.
        [query] = start()
        server.connect().rows("CALL system.cancel(?)", query)
        wait_until(lambda: shows("[role=alert]"), "its end is shown")
        assert not shows("#running")


def test_long_text_wraps_and_headers_stay_in_view(browser, office):
    browser.sign_in(office.anna, "/sql")
    sql = "SELECT value, repeat('many words ', 40) AS text, repeat('w', 300) AS word FROM generate_series(1, 60)"
    browser.query(sql)
    script = "const frame = document.querySelector('.scroll'); return frame.scrollWidth - frame.clientWidth"
    assert browser.driver.execute_script(script) == 0
    browser.resize(PHONE_PIXELS)
    browser.driver.execute_script("document.querySelector('tbody tr:last-child').scrollIntoView({block: 'end'})")
    assert 0 <= browser.boxes("thead th")[0]["top"] < browser.boxes("tbody tr")[-1]["bottom"] <= HEIGHT_PIXELS + 1


def test_the_status_line_gives_the_points_that_were_read(browser, office):
    office.customer()
    early = office.db.head()
    office.customer()
    head = office.db.head()
    browser.sign_in(office.anna, "/sql")
    for sql, points in {
        "SELECT 1": "",
        "SELECT count(*) FROM balance": f", as of commit {head}",
        f"SELECT count(*) FROM balance VERSION AS OF {early}": f", as of commit {early}",
        f"AS OF VERSION {early} SELECT count(*) FROM balance": f", as of commit {early}",
        f"SELECT count(*) FROM invoices, balance VERSION AS OF {early}": f", as of commits {early} and {head}",
    }.items():
        browser.query(sql)
        assert status(browser) == "1 row" + points, sql
    browser.query("SELECT count(*) FROM changes('balance')")
    assert status(browser).startswith("1 row, read across commits")


def test_values_that_differ_look_different(browser, office):
    browser.sign_in(office.anna, "/sql")
    nested = {
        "['a, b']": "['a, b']",
        "['a', 'b']": "['a', 'b']",
        "['NULL', NULL, 'it''s']": "['NULL', NULL, 'it''s']",
        "[[1, 2], [3]]": "[[1, 2], [3]]",
        "named_struct('a', 'x, b: 1', 'b', true)": "{a: 'x, b: 1', b: true}",
        "MAP {'k': [1]}": "{'k': [1]}",
        "decode('00ff', 'hex')": r"\x00ff",
    }
    assert browser.query("SELECT " + ", ".join(nested)) == list(nested.values())
    browser.query("SELECT * FROM (VALUES (NULL), ('NULL'), (''), (' '), ('a'), ('a '))")
    pictures = [cell.screenshot_as_png for cell in browser.driver.find_elements("css selector", "td > *")]
    assert len(set(pictures)) == 6
