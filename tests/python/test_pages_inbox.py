"""A day's work in the inbox and among the decisions, in Chromium."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, timedelta, timezone

import pytest

from browsing import DESKTOP_PIXELS, PHONE_PIXELS, UNDECIDED, Office, send, sign_in
from harness import Server, wait_until

# Two pages, of which the kind ship fills exactly one.
OPEN = 120
RISKS = ("high", "low", "low", "medium", "HIGH")
SQL_WORDS = re.compile(r"accept_changed|evidence_rows|holds_while|HOLDS WHILE|APPROVE|SELECT|system\.|=>")


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    """Order N is proposal N. Only dora sees those, and anna has the inbox of the other tests to herself."""
    with Server(tmp_path_factory.mktemp("inbox") / "data") as server:
        office = Office(server.start())
        office.dora = office.db.value("CREATE PERSON dora")
        office.db.run("GRANT APPROVE ON PROPOSAL 'refund' TO dora", "GRANT APPROVE ON PROPOSAL 'ship' TO dora")
        agents = [server.connect(server.bearer(office.db.value(f"CREATE AGENT {name}"))) for name in ("ash", "elm")]
        for number in range(1, OPEN + 1):
            kind, reason = "ship" if number % 6 else "refund", "late parcel" if number % 50 == 0 else "parcel"
            sql = "CALL system.propose(?, ?, reason => ?, risk => ?, evidence => [])"
            assert agents[number // 61].value(sql, (kind, f"order {number}", reason, RISKS[number % 5])) == number
        yield office


def listed(browser) -> list[int]:
    return [int(re.match(r"No\. (\d+)", text)[1]) for text in browser.texts(".entry > .meta, .entry > .lead > .meta")]


def pick(browser, *proposals: int) -> None:
    for proposal in proposals:
        browser.driver.execute_script("document.getElementById(arguments[0]).click()", f"pick-{proposal}")


def decisions(office, proposal: int) -> list[tuple]:
    sql = "SELECT decision, decided_by, note FROM system.decisions WHERE proposal_id = ? ORDER BY _commit"
    return office.db.rows(sql, (proposal,))


def waiting(office) -> list[int]:
    sql = "SELECT proposal_id FROM system.inbox WHERE status = 'open' AND kind IN ('ship', 'refund') ORDER BY 1"
    return [number for (number,) in office.db.rows(sql)]


def test_every_page_has_the_whole_count(browser, office):
    everything, seen = waiting(office), []
    browser.sign_in(office.dora)
    for page in range(2):
        assert browser.texts("#waiting") == [f"{len(everything)} proposals wait for a decision."]
        assert browser.texts("#place")[0].startswith(f"{page * 100 + 1} to ")
        seen += listed(browser)
        if page == 0:
            browser.click("#next-page")
    assert (seen, browser.texts("#next-page")) == (everything, [])


def test_search_and_filters_work_together_and_without_scripts(browser, office):
    browser.allow_scripts(False)
    browser.sign_in(office.dora)
    assert browser.texts("[name=kind] option, [name=proposer] option") == ["any", "refund", "ship", "any", "ash", "elm"]
    browser.search(kind="refund", risk="high", proposer="ash")
    assert listed(browser) == [24, 30, 54, 60]
    assert browser.texts("#waiting")[0].endswith("for a decision. 4 match.")
    browser.search(search="PARCEL late", kind="")
    assert listed(browser) == [50]
    browser.search(search='"parcel late"')
    assert browser.texts(".empty h2") == ["No proposals match"]
    browser.search(search="parcel", risk="", proposer="")
    browser.click("#next-page")
    assert (browser.value("search"), listed(browser)[0]) == ("parcel", 101)


def test_an_emptied_page_gives_way_to_the_one_before(browser, office):
    extra = office.agent.value("CALL system.propose('ship', 'extra', evidence => [])")
    browser.sign_in(office.dora, "/?kind=ship&page=2")
    assert listed(browser) == [extra]
    office.db.rows("CALL system.reject(?)", (extra,))
    wait_until(lambda: extra not in listed(browser), "it has gone")
    assert (len(listed(browser)), browser.texts(".empty")) == (100, [])


def test_next_leads_on_within_the_filter_and_round_to_the_first(browser, office):
    first, other, second, third = (office.propose(office.customer(), risk=risk) for risk in "acaa")
    browser.sign_in(office.anna, "/?risk=a")
    browser.click(f"#proposal-{second}")
    for proposal in (second, third, first):
        browser.click("[value=approve]")
        assert browser.texts("#done span")[0] == f"Proposal {proposal} is approved."
        if proposal != first:
            assert browser.is_in_sight("#next")
            browser.click("#next")
    assert browser.texts("#done span")[1] == "No other one waits for you here."
    browser.click("#back")
    assert (browser.value("risk"), office.outcome(other)) == ("a", UNDECIDED)


def test_several_are_decided_at_once_each_with_its_own_check_and_record(browser, office):
    customers = [office.customer() for _ in range(5)]
    good, changed, taken, also_good, left = (office.propose(customer, risk="several") for customer in customers)
    browser.sign_in(office.anna, "/?risk=several")
    assert not browser.find("#picked").is_displayed()
    pick(browser, good, changed, taken, also_good)
    browser.find("[name=note]").send_keys("Month end.")
    late = office.propose(office.customer(), risk="several")
    wait_until(lambda: late in listed(browser), "another arrives, which must not undo the ticks")
    office.bill(customers[1], 1)
    office.db.rows("CALL system.approve(?)", (taken,))
    # It may have left the list by now, as it would not have for a quicker hand.
    browser.driver.execute_script(
        "document.getElementById('picked').append(Object.assign(document.createElement('input'), arguments[0]))",
        {"type": "hidden", "name": f"pick.{taken}", "value": "on"},
    )
    browser.click("[value=approve]")
    assert (browser.texts("h1"), listed(browser)) == (
        ["You approved 2 of 4 proposals"],
        [changed, taken, good, also_good],
    )
    refusals = browser.texts(".entry .notice")
    assert refusals[0].endswith("has changed since it was read: read 1 gives other rows now.")
    assert refusals[1] == f"Not approved. Proposal {taken} was approved by admin already."
    assert [decisions(office, own) for own in (good, also_good)] == [[("approved", "anna", "Month end.")]] * 2
    assert [office.outcome(own) for own in (changed, left, late)] == [UNDECIDED] * 3
    sql = "SELECT count(DISTINCT _commit) FROM system.decisions WHERE note = 'Month end.'"
    assert office.db.value(sql) == 2
    browser.click(f"#proposal-{changed}")
    assert (browser.value("note"), browser.texts("ins")) == ("Month end.", ["101.00"])


@pytest.mark.parametrize("has_scripts", [True, False])
def test_a_whole_page_is_ticked_and_rejected(browser, office, has_scripts):
    risk = f"all {has_scripts}".lower()
    proposals = [office.propose(office.customer(), risk=risk) for _ in range(2)]
    browser.allow_scripts(has_scripts)
    browser.sign_in(office.anna)
    browser.search(risk=risk)
    if has_scripts:
        browser.find("#pick-all").click()
    else:
        browser.click("#pick-all")
    browser.click("[value=reject]")
    assert [office.outcome(own) for own in proposals] == [("rejected", "anna", None, False)] * 2


def test_a_change_is_not_approved_from_the_list(browser, office):
    proposal = office.propose_change("CREATE TABLE unseen (id INT)")
    browser.sign_in(office.server.token, "/?kind=change")
    pick(browser, proposal)
    browser.click("[value=approve]")
    assert "approved on its own page" in browser.texts(".entry .notice")[0]
    assert office.outcome(proposal) == UNDECIDED


def test_decisions_come_by_the_time_of_deciding_and_are_found_by_words_and_dates(browser, office):
    first, second, third = (office.propose(office.customer(), reason="Quarterly sweep.") for _ in range(3))
    for proposal, note in ((second, "bank called"), (third, "bank wrote"), (first, "called twice")):
        office.db.rows("CALL system.reject(?, ?)", (proposal, note))
    sql = "SELECT closed_at FROM system.inbox WHERE proposal_id = ?"
    decided = office.db.value(sql, (second,)).astimezone(UTC)
    # There, it is another day than in UTC.
    zone, hours = ("Pacific/Kiritimati", 14) if decided.hour >= 10 else ("Pacific/Pago_Pago", -11)
    local = decided.astimezone(timezone(timedelta(hours=hours)))
    browser.move_to(zone)
    browser.sign_in(office.anna, "/log?search=sweep")
    assert listed(browser) == [first, third, second]
    browser.search(search="called sweep admin BANK")
    assert listed(browser) == [second]
    assert browser.texts("time")[-1] == f"{local:%Y-%m-%d %H:%M:%S} {hours:+03}:00"
    for start, end, found in ((0, 0, [second]), (1, 2, []), (-2, -1, [])):
        browser.search(**{"from": str(local.date() + timedelta(start)), "until": str(local.date() + timedelta(end))})
        assert listed(browser) == found, (start, end)
    browser.open("/log?from=soon")
    assert browser.texts("[role=alert]") == ["'soon' is not a date. Write it like 2026-06-30."]


def test_a_decision_after_the_sign_in_has_ended_keeps_its_note(browser, office):
    proposal, note = office.propose(office.customer()), "Spoke to Åse & co.\nAll clear."
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    browser.find("[name=note]").send_keys(note)
    browser.end_sign_in()
    browser.click("[value=approve]")
    assert browser.texts("[role=alert]") == ["Your sign-in has ended, so nothing was decided. Your note is kept."]
    browser.give_token("mistyped")
    browser.give_token(office.anna)
    assert "was not recorded" in browser.texts("#unsent")[0]
    assert (browser.value("note"), office.outcome(proposal)) == (note, UNDECIDED)
    browser.click("[value=approve]")
    assert office.outcome(proposal) == ("approved", "anna", note, False)


def test_ticks_outlive_the_sign_in_too(browser, office):
    ticked, left = (office.propose(office.customer(), risk="ended") for _ in range(2))
    browser.sign_in(office.anna, "/?risk=ended")
    pick(browser, ticked)
    browser.fill("note", "Both fine.")
    browser.end_sign_in()
    wait_until(browser.find("#stale").is_displayed, "the inbox says that it is not updating")
    browser.click("[value=approve]")
    browser.give_token(office.anna)
    assert (office.outcome(ticked), len(browser.texts("#unsent"))) == (UNDECIDED, 1)
    browser.click("[value=approve]")
    assert [office.outcome(ticked), office.outcome(left)] == [("approved", "anna", "Both fine.", False), UNDECIDED]


def test_a_form_of_an_earlier_sign_in_keeps_its_note(browser, office):
    """As when she has signed in again in another tab."""
    proposal = office.propose(office.customer())
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    browser.fill("note", "Typed long ago.")
    secret = sign_in(office.server, office.anna)[0].partition("=")[2]
    browser.driver.add_cookie({"name": "asofdb_page", "value": secret, "httpOnly": True})
    browser.click("[value=reject]")
    assert "so nothing was decided" in browser.texts("[role=alert]")[0]
    browser.click("#again")
    assert (browser.value("note"), office.outcome(proposal)) == ("Typed long ago.", UNDECIDED)


def test_a_double_click_decides_once_and_shows_no_error(browser, office):
    proposal = office.propose(office.customer())
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    # The first click's request has arrived, and the page is still there for the second.
    first_click = """const form = document.getElementById('decide'), done = arguments[0];
        const body = new URLSearchParams(new FormData(form, form.querySelector('[value=approve]')));
        fetch(form.action, {method: 'POST', body}).then(reply => done(reply.status))"""
    assert browser.driver.execute_async_script(first_click) == 200
    browser.click("[value=approve]")
    assert (browser.texts("[role=alert]"), browser.texts("#done span")[0]) == ([], f"Proposal {proposal} is approved.")
    assert decisions(office, proposal) == [("approved", "anna", None)]


def test_an_old_form_does_not_undo_a_revocation_and_the_timeline_has_each_decision(browser, office):
    proposal = office.propose(office.customer())
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    office.db.rows("CALL system.approve(?)", (proposal,))
    office.db.rows("CALL system.revoke_approval(?, 'It is fraud.')", (proposal,))
    browser.click("[value=approve]")
    assert "taken back after your page was shown" in browser.texts("[role=alert]")[0]
    assert (office.outcome(proposal)[0], "Decision note" in browser.facts()) == ("open", False)
    browser.click("[value=approve]")
    steps = ["Approved by admin", "Approval taken back by admin", "Approved by anna", "Carrying out"]
    assert browser.texts(".steps strong")[2:] == steps
    assert browser.texts(".steps .meta")[3].endswith("It is fraud.")


def test_forms_that_race_decide_once_and_another_decision_is_still_refused(office):
    proposal = office.propose(office.customer())
    cookie, csrf = sign_in(office.server, office.anna)

    def post(decision: str, seen: int) -> int:
        form = {"decision": decision, "csrf": csrf, "seen_commit": seen}
        return send(office.server, f"/proposals/{proposal}", form, cookie=cookie).status

    for decision in ("approve", "revoke", "reject"):
        seen = office.db.head()
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(post, [decision] * 4, [seen] * 4)) == [303] * 4
    assert post("approve", seen) == 409
    assert [decision for decision, *_ in decisions(office, proposal)] == ["approved", "revoked", "rejected"]


@pytest.mark.parametrize("width", [DESKTOP_PIXELS, PHONE_PIXELS])
@pytest.mark.parametrize("has_condition", [False, True])
def test_a_refusal_speaks_plainly_with_the_box_in_sight(browser, office, width, has_condition):
    customer = office.customer()
    condition = {"holds_while": f"SELECT owed < 500 FROM balance WHERE customer = '{customer}'"}
    proposal = office.propose(customer, reason="A long story. " * 200, **(condition if has_condition else {}))
    browser.resize(width)
    browser.sign_in(office.anna, f"/proposals/{proposal}")
    office.bill(customer, 900)
    browser.click("[value=approve]")
    [refusal] = browser.texts("[role=alert]")
    assert refusal.startswith("Your decision was not recorded.")
    assert refusal.endswith("To approve it all the same, tick the box.")
    assert not SQL_WORDS.search(refusal)
    assert browser.is_in_sight("[role=alert], [name=accept_changed]")
    if width == DESKTOP_PIXELS:
        browser.open(f"/proposals/{proposal}")
        assert browser.is_in_sight("#changes, [name=accept_changed], [value=approve]")


def test_a_proposer_withdraws(browser, office):
    token = office.db.value("CREATE PERSON paul")
    paul = office.server.connect(office.server.bearer(token))
    proposal = paul.value("CALL system.propose('release', 'second thoughts', evidence => [])")
    browser.sign_in(token)
    assert browser.texts(".pick") == []
    browser.click(f"#proposal-{proposal}")
    assert browser.texts("main button") == ["Withdraw"]
    browser.click("[value=withdraw]")
    assert (browser.texts("h1"), office.outcome(proposal)[:2]) == (["second thoughts withdrawn"], ("withdrawn", "paul"))


def test_an_agents_token_does_not_sign_in(browser, office):
    token = office.db.value("CREATE AGENT visitor")
    browser.sign_in(token)
    assert "these pages are for people" in browser.texts("[role=alert]")[0]
    assert browser.driver.get_cookie("asofdb_page") is None
    assert office.server.get("/", token).status == 403


def test_a_limit_on_approving_is_told_in_place_of_the_form(browser, office):
    token = office.db.value("CREATE PERSON junior")
    office.db.run(
        "CREATE PROPOSAL KIND credit (amount INT)",
        "GRANT PROPOSE ON PROPOSAL 'credit' TO scout",
        "GRANT APPROVE ON PROPOSAL 'credit' WHERE payload.amount <= 500 TO junior",
    )
    small, large = (office.propose(office.customer(), kind="credit", payload=f'{{"amount": {n}}}') for n in (5, 5000))
    browser.sign_in(token, f"/proposals/{large}")
    [why] = browser.texts("#barred")
    assert ("junior" in why, SQL_WORDS.search(why), browser.texts("#decide")) == (True, None, [])
    browser.click("#next")
    browser.click("[value=approve]")
    assert [office.outcome(own)[0] for own in (small, large)] == ["approved", "open"]


def test_an_agents_owner_is_told_that_another_person_must_approve_too(browser, office):
    token = office.db.value("CREATE PERSON olga")
    agent = office.server.connect(office.server.bearer(office.db.value("CREATE AGENT own OWNER olga VERSION 'v7'")))
    office.db.run(
        "CREATE PROPOSAL KIND payout",
        "GRANT PROPOSE ON PROPOSAL 'payout' TO own",
        "GRANT APPROVE ON PROPOSAL 'payout' TO olga",
    )
    proposal = agent.value("CALL system.propose('payout', 'bonus', evidence => [])")
    browser.sign_in(token, f"/proposals/{proposal}")
    assert (browser.facts()["Agent's owner"], browser.facts()["Agent's version"]) == ("olga", "v7")
    browser.click("[value=approve]")
    assert browser.texts("#another")[0].startswith("Approved by olga. Another person must approve too, as the agent's")
    assert (browser.texts("#decide button"), office.outcome(proposal)[0]) == (
        ["Reject", "Take the approval back"],
        "open",
    )
    browser.click("#back")
    assert browser.texts(".entry .meta")[0].endswith("approved by olga, and needs another person")
