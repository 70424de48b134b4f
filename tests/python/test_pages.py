"""The web pages, in real Chromium and over plain HTTP."""

import json
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By

from browsing import MARKUP, PHONE_PIXELS, UNDECIDED, Browser, Office, literal, name, send, sign_in
from harness import Server, wait_until

PAGES = ("/", "/proposals/1", "/proposals/1/reads/1", "/log", "/tables", "/table?name=balance", "/sql", "/nowhere")


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("pages") / "data") as server:
        office = Office(server.start())
        assert office.propose(office.customer()) == 1
        yield office


@pytest.fixture(scope="module")
def awkward_pages(office):
    """Each kind of page, with markup and one long word in all that a user or an agent can write."""
    text = MARKUP + "w" * 120
    table = name(MARKUP)
    office.db.run(
        f"CREATE TABLE awkward (id VARCHAR, amount INT, {name(MARKUP)} VARCHAR)",
        f"CREATE STATE TABLE {table} PRIMARY KEY (id) AS SELECT * FROM awkward",
        f"COMMENT ON TABLE {table} IS {literal('table ' + text)}",
        f"COMMENT ON COLUMN {table}.id IS {literal('column ' + text)}",
        f"INSERT INTO awkward VALUES ({literal('key ' + text)}, 1, {literal('value ' + text)})",
    )
    customer = "row " + text
    office.bill(customer, 100)
    words = {field: f"{field} {text}" for field in ("subject", "reason", "rule")}
    payload = json.dumps({"payload": text})
    decided = office.propose(customer, **words, payload=payload)
    office.db.rows("CALL system.approve(?, ?)", (decided, "note " + text))
    waiting = office.propose(customer, **words, payload=payload)
    office.bill(customer, 1)
    about = "/table?" + urlencode({"name": MARKUP})
    case = [*words.values(), payload, customer]
    return {
        "/": [words["subject"], words["reason"]],
        f"/proposals/{waiting}": case,
        f"/proposals/{waiting}/reads/1": [words["subject"], customer],
        "/?" + urlencode({"search": MARKUP, "kind": text}): ["No proposals match"],
        f"/proposals/{decided}": [*case, "note " + text],
        "/log?" + urlencode({"search": MARKUP}): [words["subject"], "note " + text],
        "/tables": ["table " + text],
        about: ["table " + text, "column " + text, "key " + text],
        f"{about}&{urlencode({'key.id': 'key ' + text})}": ["value " + text],
        "/sql?" + urlencode({"sql": text}): [],
        "/table?" + urlencode({"name": "<img src=x>"}): ["<img src=x>"],
        "/nowhere": [],
    }


def tour(browser: Browser, office: Office, pages: dict[str, list[str]]):
    """Stops at every page, with the texts that it must show."""
    browser.open("/")
    yield "sign-in", []
    browser.sign_in(office.server.token)
    for path, texts in pages.items():
        browser.open(path)
        yield path, texts
    browser.open("/sql")
    browser.query(f"SELECT * FROM {name(MARKUP)}")
    yield "a result", ["value " + MARKUP]
    browser.query(f"SELECT CAST({literal(MARKUP + 'w' * 120)} AS INT)")
    yield "an error", ["<script>ran=1</script>"]


def test_a_proposal_arrives_is_approved_and_is_found_in_the_log(browser, office):
    browser.sign_in(office.anna)
    assert browser.texts("h1, .who span") == ["anna", "Inbox"]
    browser.mark()
    customer = office.customer()
    condition = f"SELECT owed < 500 FROM balance WHERE customer = '{customer}'"
    proposal = office.propose(customer, rule="owed < 500", risk="low", holds_while=condition)
    wait_until(lambda: browser.texts(f"#proposal-{proposal} .lead") == [f"{customer} release low risk"], "it arrives")
    assert not browser.has_left_mark()

    office.bill(customer, 25)
    browser.click(f"#proposal-{proposal}")
    assert browser.texts("dd") == ["Within the limit.", "owed < 500", f"{condition} true now"]
    assert browser.texts("td") == [customer, "100.00 → 125.00"]
    assert (browser.texts("del"), browser.texts("ins")) == (["100.00"], ["125.00"])
    browser.find("[name=note]").send_keys("Checked with the bank.")
    # The agent's own condition does not excuse a change.
    browser.find("[name=accept_changed]").click()
    browser.click("[value=approve]")
    assert browser.texts("h1") == [f"{customer} approved low risk"]
    assert office.outcome(proposal) == ("approved", "anna", "Checked with the bank.", True)

    office.db.rows("CALL system.reject(?)", (office.propose(office.customer()),))
    browser.follow("Decisions")
    browser.find("[name=search]").send_keys("WITH THE BANK")
    browser.click("[role=search] button")
    assert browser.texts(".entry > .lead strong") == [customer]
    assert browser.texts(".steps strong") == ["Read", "Proposed by scout", "Approved by anna", "Carrying out"]
    browser.follow("Inbox")
    assert browser.texts(f"#proposal-{proposal}") == []


def test_the_same_by_keyboard_alone(browser, office):
    browser.open("/")
    wait_until(lambda: browser.has_focus("[name=token]"), "the token's field has the focus")
    browser.enter(office.anna)
    browser.tab_to(".skip")
    browser.press(Keys.ENTER)
    browser.tab_to("#proposal-1")
    customer = office.customer()
    proposal = office.propose(customer)
    wait_until(lambda: browser.texts(f"#proposal-{proposal}"), "it arrives")
    assert browser.has_focus("#proposal-1")

    office.bill(customer, 25)
    browser.tab_to(f"#proposal-{proposal}")
    browser.enter()
    assert browser.texts("del, ins") == ["100.00", "125.00"]
    browser.tab_to("[name=accept_changed]")
    browser.press(Keys.SPACE)
    browser.tab_to("[name=note]")
    browser.press("No mouse.")
    browser.tab_to("[value=approve]")
    browser.enter()
    assert office.outcome(proposal) == ("approved", "anna", "No mouse.", True)

    browser.tab_to("nav [href='/log']")
    browser.enter()
    browser.tab_to("[name=search]")
    browser.enter(customer)
    assert browser.texts(".entry > .lead strong, .reason") == [customer, "No mouse."]


@pytest.mark.parametrize("changes_while_shown", [False, True])
def test_changed_evidence_needs_the_checkbox(browser, office, changes_while_shown):
    customer = office.customer()
    proposal = office.propose(customer)
    if not changes_while_shown:
        office.bill(customer, 900)
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    if changes_while_shown:
        assert browser.texts("del, ins, [name=accept_changed]") == []
        office.bill(customer, 900)
    browser.find("[name=note]").send_keys("Known.")
    browser.click("[value=approve]")
    assert "changed" in browser.find("[role=alert]").text
    assert browser.texts("del, ins") == ["100.00", "1000.00"]
    assert office.outcome(proposal) == UNDECIDED

    browser.find("[name=accept_changed]").click()
    browser.click("[value=approve]")
    assert office.outcome(proposal) == ("approved", "anna", "Known.", True)


def test_accepting_a_change_does_not_accept_a_later_one(browser, office):
    customer = office.customer()
    proposal = office.propose(customer)
    office.bill(customer, 1600)
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    assert browser.texts("ins") == ["1700.00"]
    office.bill(customer, 90_000)
    browser.find("[name=accept_changed]").click()
    browser.click("[value=approve]")
    assert "changed" in browser.find("[role=alert]").text
    assert (browser.texts("ins"), office.outcome(proposal)) == (["91700.00"], UNDECIDED)


def test_an_approval_is_taken_back(browser, office):
    proposal = office.propose(office.customer())
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    browser.click("[value=approve]")
    assert office.outcome(proposal)[0] == "approved"
    browser.click("[value=revoke]")
    assert office.outcome(proposal)[0] == "open"
    assert browser.texts("#decide button") == ["Approve", "Reject"]


def test_a_read_that_was_cited_by_default_is_checked_and_not_shown(browser, office):
    customer = office.customer()
    office.agent.rows("SELECT 'in confidence', owed FROM balance WHERE customer = ?", (customer,))
    proposal = office.agent.value("CALL system.propose('release', 'someone')")
    office.bill(customer, 1)
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    [shown] = browser.texts("main")
    assert "changed since" in shown
    assert "in confidence" not in shown
    assert customer not in shown


def test_a_kind_shows_what_approving_runs_and_then_what_it_wrote(browser, office):
    condition, insert = "SELECT owed > 50 FROM balance WHERE customer = payload.customer", "INSERT INTO holds"
    office.db.run(
        "CREATE TABLE holds (customer VARCHAR)",
        f"""CREATE PROPOSAL KIND hold (customer VARCHAR) HOLDS WHILE ({condition}) APPROVALS 2
            CARRY OUT ({insert} VALUES (payload.customer))""",
        "GRANT PROPOSE ON PROPOSAL 'hold' TO scout",
        "GRANT APPROVE ON PROPOSAL 'hold' TO anna",
        "GRANT SELECT ON holds TO anna",
    )
    customer = office.customer()
    proposal = office.propose(customer, kind="hold", payload=json.dumps({"customer": customer}))
    office.db.rows("CALL system.approve(?)", (proposal,))
    office.bill(customer, 1)
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    facts = browser.facts()
    assert (facts["Holds while"], facts["Approvals"]) == (f"{condition} true now", "1 of 2: admin")
    assert facts["Approving runs"].startswith(insert)
    assert browser.texts("[name=accept_changed]") == []
    browser.click("[value=approve]")
    assert browser.texts("#written dt, #written dd") == ["holds", f'{{"customer":"{customer}"}}']
    assert browser.texts("[value=revoke]") == []


def test_a_rejection_needs_no_checkbox(browser, office):
    customer = office.customer()
    proposal = office.propose(customer)
    office.bill(customer, 900)
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    browser.click("[value=reject]")
    assert (browser.texts("h1"), browser.texts("#decide")) == ([f"{customer} rejected"], [])
    assert office.outcome(proposal) == ("rejected", "anna", None, False)


def test_a_change_shows_its_diff_and_dry_run_and_runs_on_approval(browser, office):
    old, new = "SELECT 1 AS n WHERE false", f"SELECT {literal(MARKUP + 'w' * 120)} AS n"
    office.db.run(f"CREATE VIEW sample AS {old}", "GRANT SELECT ON sample TO scout")
    proposal = office.propose_change(f"CREATE OR REPLACE VIEW sample AS {new}")
    browser.sign_in(office.server.token)
    browser.click(f"#proposal-{proposal}")
    assert browser.texts("#diff .line") == ["CREATE VIEW sample AS", f"-{old}", f"+{new}"]
    assert (browser.texts("#diff .bad"), browser.texts("#diff .good")) == ([f"-{old}"], [f"+{new}"])
    assert browser.texts("dd")[-1] == "sample would give 1 row, and gives 0 rows now."
    browser.resize(PHONE_PIXELS)
    assert browser.driver.execute_script("return document.documentElement.scrollWidth") <= PHONE_PIXELS
    browser.click("[value=approve]")
    assert browser.texts("h1")[0].endswith("view sample approved")
    assert browser.texts("#diff .good") == [f"+{new}"]
    assert office.db.value("SELECT n FROM sample").startswith(MARKUP)


def test_a_stale_change_says_so_and_offers_no_way_round(browser, office):
    proposal = office.propose_change("CREATE TABLE contested (id INT)")
    browser.sign_in(office.server.token, f"/proposals/{proposal}")
    office.db.run("CREATE TABLE contested (other INT)")
    browser.click("[value=approve]")
    assert "can no longer run as it was shown" in browser.find("[role=alert]").text
    assert office.outcome(proposal) == UNDECIDED
    assert browser.texts("[name=accept_changed]") == []


def test_markup_shows_as_text_and_runs_nothing(browser, office, awkward_pages):
    for page, texts in tour(browser, office, awkward_pages):
        [shown] = browser.texts("main")
        assert [text for text in texts if text not in shown] == [], page
        assert browser.texts("body script, [onerror], img:not(.brand img)") == [], page
        assert browser.driver.execute_script("return window.ran") is None, page


def test_a_table_with_markup_in_its_name_can_be_followed_to_its_rows(browser, office, awkward_pages):
    browser.sign_in(office.server.token, "/tables")
    browser.leave_by(browser.driver.find_element(By.PARTIAL_LINK_TEXT, "<script>").click)
    assert browser.driver.title == f"{MARKUP} · asofdb"
    browser.follow("Query it")
    assert browser.texts("th")[:3] == ["id", "amount", MARKUP]


def test_no_page_scrolls_sideways_on_a_phone(browser, office, awkward_pages):
    browser.resize(PHONE_PIXELS)
    script = "const page = document.documentElement; return [innerWidth, page.scrollWidth - page.clientWidth]"
    widths = {page: browser.driver.execute_script(script) for page, _ in tour(browser, office, awkward_pages)}
    assert widths == {page: [PHONE_PIXELS, 0] for page in widths}


def test_a_difference_is_in_sight_on_a_phone(browser, office):
    customer = "a customer whose name is far wider than the screen of any phone"
    office.bill(customer, 100)
    proposal = office.propose(customer)
    office.bill(customer, 1)
    browser.resize(PHONE_PIXELS)
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    for mark in (browser.find("del").rect, browser.find("ins").rect):
        assert 0 < mark["x"] < PHONE_PIXELS - mark["width"]


def test_no_page_loads_from_elsewhere_or_breaks_its_policy(browser, office, awkward_pages):
    for page, _ in tour(browser, office, awkward_pages):
        assert browser.complaints() == [], page
    # Chromium draws the icons of its own controls from data: addresses.
    requests = {address for address in browser.requests() if not address.startswith("data:")}
    assert {f"{browser.site}/assets/{file}" for file in ("style.css", "live.js", "icon.svg")} <= requests
    assert [address for address in requests if not address.startswith(browser.site + "/")] == []

    browser.driver.execute_script("document.body.setAttribute('onclick', 'ran = 1'); document.body.click()")
    assert browser.driver.execute_script("return window.ran") is None
    wait_until(lambda: "Content Security Policy" in "".join(browser.complaints()), "a breach is reported")


@pytest.mark.parametrize(
    ("table", "columns", "key", "other"),
    [
        ("by_text", {"id": "VARCHAR"}, ["O'Neil & Søn"], ["O'Neil"]),
        ("by_number", {"id": "BIGINT"}, ["9007199254740993"], ["9007199254740992"]),
        ("by_date", {"day": "DATE"}, ["2026-03-01"], ["2026-03-02"]),
        ("by_both", {"site": "VARCHAR", "bin": "INT"}, ["north", "7"], ["north", "8"]),
    ],
    ids=["text", "number", "date", "composite"],
)
def test_the_history_of_one_key(browser, office, table, columns, key, other):
    typed = ", ".join(f"{column} {kind}" for column, kind in columns.items())
    office.db.run(
        f"CREATE TABLE {table}_set ({typed}, level INT)",
        f"CREATE STATE TABLE {table} PRIMARY KEY ({', '.join(columns)}) AS SELECT * FROM {table}_set",
    )
    for values, level in ((key, 10), (other, 99), (key, 30), (key, 20)):
        office.db.run(f"INSERT INTO {table}_set VALUES ({', '.join(map(literal, values))}, {level})")
    browser.sign_in(office.server.token, "/tables")
    browser.follow(table)
    browser.follow(", ".join(other))
    assert browser.texts("#history li .lead") == ["Created level 99"]

    for column, value in zip(columns, key, strict=True):
        browser.fill(f"key.{column}", value)
    browser.click("#history button")
    assert browser.texts("#history li .lead") == ["level 30 → 20", "level 10 → 30", "Created level 10"]
    assert [title.split()[0] for title in browser.texts("circle title")] == ["10", "30", "20"]
    first, second, third = (dot.rect for dot in browser.driver.find_elements(By.CSS_SELECTOR, "circle"))
    assert first["x"] < second["x"] < third["x"]
    assert second["y"] < third["y"] < first["y"]


def test_the_sql_box_reads_as_of_a_time_a_tag_or_a_commit(browser, office):
    customer = office.customer()
    commit = office.db.head()
    office.db.rows("CALL system.create_tag(name => 'month_end')")
    # The picker has whole seconds.
    moment = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=1)
    wait_until(lambda: datetime.now(UTC) > moment, "the next second begins")
    office.bill(customer, 50)
    owed, time = f"SELECT owed FROM balance WHERE customer = '{customer}'", f"{moment:%Y-%m-%dT%H:%M:%S}"

    browser.sign_in(office.server.token, "/sql")
    browser.leave_by(lambda: browser.find("[name=sql]").send_keys(owed, Keys.CONTROL, Keys.ENTER))
    assert browser.texts("td") == ["150.00"]
    assert browser.find("#tags option").get_attribute("value") == "month_end"
    assert browser.query(owed, time=time) == ["100.00"]
    assert browser.query(owed, version="month_end") == ["100.00"]
    assert browser.query(owed, version=str(commit)) == ["100.00"]
    assert browser.texts("[role=status]") == [f"1 row, as of commit {commit}"]
    assert browser.query(owed, time=time, version="month_end") == []
    assert browser.texts("[role=alert]") == ["Give a time, or a commit or tag, but not both."]


def test_the_sql_box_takes_a_time_on_the_minute(browser, office):
    """A browser leaves out seconds that are zero."""
    browser.sign_in(office.server.token, "/sql")
    assert browser.query("SELECT * FROM balance", time="2001-02-03T09:14") == []
    assert re.search("2001-02-03.09:14:00.* is before", browser.find("[role=alert]").text)


def test_the_sql_box_refuses_writes(browser, office):
    browser.sign_in(office.server.token, "/sql")
    before = office.db.last_write()
    insert = "INSERT INTO invoices VALUES ('acme', 1)"
    for sql in (insert, "CREATE TABLE made (id INT)", "CALL system.reject(1)", "CREATE PERSON made"):
        assert browser.query(sql) == []
        assert browser.texts("[role=alert]") == ["Only a query can be run here, such as SELECT, SHOW or DESCRIBE."]
    for sql in (f"SELECT 1; {insert}", f"EXPLAIN ANALYZE {insert}", "SELECT 1 AS id INTO made"):
        assert browser.query(sql) == [], sql
        assert len(browser.texts("[role=alert]")) == 1, sql
    assert office.db.last_write() == before


def test_an_open_inbox_asks_to_sign_in_once_the_token_is_rotated(browser, office):
    browser.sign_in(office.db.value("CREATE PERSON leaver"))
    browser.leave_by(lambda: office.db.value("ALTER PERSON leaver ROTATE TOKEN"))
    assert browser.texts("h1") == ["Sign in"]


@pytest.mark.parametrize("headers", [{}, {"cookie": "asofdb_page=wrong"}, {"authorization": "Bearer wrong"}])
def test_every_page_needs_a_token(office, headers):
    replies = [send(office.server, path, **headers) for path in PAGES]
    form = {"decision": "reject", "sql": "SELECT * FROM balance"}
    replies += [
        send(office.server, path, form, **headers)
        for path in ("/proposals/1", "/decide", "/sql", "/sql/download", "/sign-out")
    ]
    for reply in replies:
        assert (reply.status, "<h1>Sign in</h1>" in reply.text, "customer" in reply.text) == (401, True, False)
        assert reply.headers["content-security-policy"].startswith("default-src 'none';")
    assert office.outcome(1) == UNDECIDED


def test_a_wrong_token_gets_no_cookie(office):
    reply = send(office.server, "/sign-in", {"token": "wrong"})
    assert (reply.status, reply.headers.get("set-cookie")) == (401, None)


def test_the_cookie_is_kept_from_scripts_and_other_sites(office):
    cookie, *attributes = send(office.server, "/sign-in", {"token": office.anna}).headers["set-cookie"].split("; ")
    assert set(attributes) == {"Path=/", "HttpOnly", "SameSite=Lax"}
    assert office.anna not in cookie


def test_the_cookie_is_secure_under_tls(data, certificate):
    with Server(data, certificate) as server:
        server.start()
        _, *attributes = send(server, "/sign-in", {"token": server.token}).headers["set-cookie"].split("; ")
        assert set(attributes) == {"Path=/", "HttpOnly", "SameSite=Lax", "Secure"}


def test_only_the_pages_own_form_decides(office):
    server, proposal = office.server, office.propose(office.customer())
    (cookie, csrf), (_, anothers_csrf) = sign_in(server, office.anna), sign_in(server, office.anna)
    path, form = f"/proposals/{proposal}", {"decision": "approve", "csrf": csrf}
    for forged in ({"decision": "approve"}, form | {"csrf": ""}, form | {"csrf": anothers_csrf}):
        assert send(server, path, forged, cookie=cookie, origin=server.http).status == 403, forged
    for source in (
        {"origin": "https://elsewhere.invalid"},
        {"origin": "http://127.0.0.1"},
        {"origin": "null"},
        {"sec_fetch_site": "cross-site"},
        {"sec_fetch_site": "same-site"},
    ):
        assert send(server, path, form, cookie=cookie, **source).status == 403, source
        assert send(server, "/sign-in", {"token": office.anna}, **source).status == 403, source
    assert send(server, f"{path}?{urlencode(form)}", cookie=cookie).status == 200
    assert office.outcome(proposal) == UNDECIDED

    assert send(server, path, form, cookie=cookie, origin=server.http).status == 303
    assert office.outcome(proposal) == ("approved", "anna", None, False)


@pytest.mark.parametrize(
    ("wanted", "reached"),
    [
        ("/proposals/1", "/proposals/1"),
        ("/log?search=acme", "/log?search=acme"),
        ("/?risk=high", "/?risk=high"),
        ("https://elsewhere.invalid/log", "/"),
        ("//elsewhere.invalid", "/"),
        ("/\\elsewhere.invalid", "/"),
        ("/\t/elsewhere.invalid", "/"),
        ("javascript:ran=1", "/"),
        ("/log\r\nlocation: //elsewhere.invalid", "/"),
    ],
)
def test_next_cannot_lead_elsewhere(office, wanted, reached):
    reply = send(office.server, "/sign-in", {"token": office.anna, "next": wanted})
    assert (reply.status, reply.headers["location"]) == (303, reached)


def test_signing_out_ends_that_sign_in(office):
    server = office.server
    (cookie, csrf), (other_cookie, _) = sign_in(server, office.anna), sign_in(server, office.anna)
    assert send(server, "/sign-out", {}, cookie=cookie).status == 403
    assert send(server, "/", cookie=cookie).status == 200
    assert "Max-Age=0" in send(server, "/sign-out", {"csrf": csrf}, cookie=cookie).headers["set-cookie"]
    assert send(server, "/", cookie=cookie).status == 401
    assert send(server, "/", cookie=other_cookie).status == 200


def test_rotating_the_token_ends_the_sign_in(office):
    cookie, _ = sign_in(office.server, office.db.value("CREATE PERSON bert"))
    assert send(office.server, "/", cookie=cookie).status == 200
    token = office.db.value("ALTER PERSON bert ROTATE TOKEN")
    assert send(office.server, "/", cookie=cookie).status == 401
    assert send(office.server, "/", cookie=sign_in(office.server, token)[0]).status == 200


def test_a_person_without_rights_sees_nothing(office):
    server, customer = office.server, office.customer()
    office.db.rows("CALL system.reject(?)", (office.propose(customer),))
    proposal = office.propose(customer)
    cookie, csrf = sign_in(server, office.db.value("CREATE PERSON visitor"))
    for path, status, secret in (
        ("/", 200, customer),
        ("/log", 200, customer),
        (f"/proposals/{proposal}", 404, customer),
        (f"/proposals/{proposal}/reads/1", 404, customer),
        ("/tables", 200, "balance"),
        ("/table?name=balance", 404, "owed"),
        ("/table?" + urlencode({"schema": "system", "name": "inbox", "key.proposal_id": proposal}), 200, customer),
    ):
        assert secret in server.get(path, server.token).text, path
        reply = send(server, path, cookie=cookie)
        assert (reply.status, secret in reply.text) == (status, False), path
    for sql in ("SELECT * FROM balance", "SELECT * FROM system.inbox", f"SELECT * FROM evidence_rows({proposal}, 1)"):
        assert customer in send(server, "/sql", {"sql": sql}, authorization=f"Bearer {server.token}").text, sql
        address = send(server, "/sql", {"sql": sql, "csrf": csrf}, cookie=cookie).headers["location"]
        download = send(server, "/sql/download", {"sql": sql, "format": "csv", "csrf": csrf}, cookie=cookie)
        assert customer not in send(server, address, cookie=cookie).text + download.text, sql
    # The refusal does not tell whether there is such a proposal.
    for number in (proposal, proposal + 1):
        reply = send(server, f"/proposals/{number}", {"decision": "approve", "csrf": csrf}, cookie=cookie)
        assert (reply.status, f"There is no proposal {number} that visitor" in reply.text) == (403, True)
    assert office.outcome(proposal) == UNDECIDED
