"""What the tests of the pages share: a database to decide in, and Chromium."""

import json
import os
import re
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from urllib.parse import urlencode

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from harness import DEADLINE_SECONDS, Reply, Server, wait_until
from peers import need

CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
DESKTOP_PIXELS, PHONE_PIXELS, HEIGHT_PIXELS = 1280, 390, 800
TABS_MAX = 60
MARKUP = "\"'></textarea></title><img src=x onerror=ran=1><script>ran=1</script>&amp;"


def name(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


class Office:
    """A database of balances, in which scout proposes and anna decides."""

    def __init__(self, server: Server):
        self.server, self.db, self.numbers = server, server.connect(), count(1)
        self.db.run(
            "CREATE TABLE invoices (customer VARCHAR, amount DECIMAL(12,2))",
            """CREATE STATE TABLE balance PRIMARY KEY (customer)
               WITH ('merge-engine' = 'aggregation', 'fields.owed.aggregate-function' = 'sum')
               AS SELECT customer, amount AS owed FROM invoices""",
        )
        self.anna = self.db.value("CREATE PERSON anna")
        self.agent = server.connect(server.bearer(self.db.value("CREATE AGENT scout")))
        self.db.run("GRANT SELECT ON balance TO scout", "GRANT APPROVE ON PROPOSAL 'release' TO anna")

    def bill(self, customer: str, amount: int) -> None:
        self.db.run(f"INSERT INTO invoices VALUES ({literal(customer)}, {amount})")

    def customer(self) -> str:
        """A new one, who owes 100."""
        customer = f"customer {next(self.numbers):03}"
        self.bill(customer, 100)
        return customer

    def propose(self, customer: str, **arguments: str) -> int:
        self.agent.rows("SELECT customer, owed FROM balance WHERE customer = ?", (customer,))
        given = {"kind": "release", "subject": customer, "reason": "Within the limit."} | arguments
        listed = ", ".join(f"{argument} => {literal(text)}" for argument, text in given.items())
        return self.agent.value(f"CALL system.propose({listed}, evidence => [last_read_id()])")

    def cite(self, *reads: str) -> int:
        """A proposal that rests on these queries."""
        ids = []
        for sql in reads:
            self.agent.rows(sql)
            ids.append(self.agent.value("SELECT last_read_id()"))
        return self.agent.value(f"CALL system.propose('release', 'case {next(self.numbers)}', evidence => {ids})")

    def propose_change(self, statement: str) -> int:
        return self.agent.rows("CALL system.propose_change(?, 'It is needed.')", (statement,))[0][0]

    def outcome(self, proposal: int) -> tuple:
        [row] = self.db.rows(
            "SELECT status, closed_by, note, coalesce(accept_changed, false) FROM system.inbox WHERE proposal_id = ?",
            (proposal,),
        )
        return row


UNDECIDED = ("open", None, None, False)


class Browser:
    def __init__(self, driver: webdriver.Chrome, site: str):
        self.driver, self.site = driver, site

    def resize(self, width: int) -> None:
        screen = {"width": width, "height": HEIGHT_PIXELS, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)

    def reset(self) -> None:
        """As a new visitor's, on a desk in UTC."""
        self.driver.get("about:blank")
        self.driver.execute_cdp_cmd("Network.clearBrowserCookies", {})
        self.resize(DESKTOP_PIXELS)
        self.move_to("UTC")
        self.allow_scripts(True)
        self.set_medium("screen")
        self.requests()

    def move_to(self, zone: str) -> None:
        self.driver.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": zone})

    def allow_scripts(self, is_allowed: bool) -> None:
        self.driver.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not is_allowed})

    def set_medium(self, medium: str) -> None:
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": medium})

    def end_sign_in(self) -> None:
        """On the server, which is how it ends after idle hours or a restart."""
        cookie = "asofdb_page=" + self.driver.get_cookie("asofdb_page")["value"]
        form = urlencode({"csrf": self.find("[name=csrf]").get_attribute("value")})
        with closing(HTTPConnection(self.site.partition("://")[2], timeout=DEADLINE_SECONDS)) as connection:
            connection.request("POST", "/sign-out", form, {"cookie": cookie})
            assert connection.getresponse().status == 303

    def open(self, path: str) -> None:
        self.driver.get(self.site + path)

    def find(self, selector: str):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector: str) -> list[str]:
        """Read in one step, as the inbox may be replaced between two."""
        script = (
            "return [...document.querySelectorAll(arguments[0])].map(found => found.innerText ?? found.textContent)"
        )
        return [" ".join(text.split()) for text in self.driver.execute_script(script, selector)]

    def facts(self) -> dict[str, str]:
        return dict(zip(self.texts("dt"), self.texts("dd"), strict=True))

    def value(self, field: str) -> str:
        return self.driver.execute_script("return document.getElementsByName(arguments[0])[0].value", field)

    def boxes(self, selector: str) -> list[dict[str, float]]:
        """Where they are in the window."""
        script = "return [...document.querySelectorAll(arguments[0])].map(own => own.getBoundingClientRect().toJSON())"
        return self.driver.execute_script(script, selector)

    def is_in_sight(self, selector: str) -> bool:
        """Whether all that match can be seen without scrolling, and there is one."""
        width, boxes = self.driver.execute_script("return innerWidth"), self.boxes(selector)
        return bool(boxes) and all(
            0 <= box["left"] < box["right"] <= width and 0 <= box["top"] < box["bottom"] <= HEIGHT_PIXELS
            for box in boxes
        )

    def search(self, **fields: str) -> None:
        for field, text in fields.items():
            self.fill(field, text)
        self.click("[role=search] button")

    def fill(self, field: str, text: str) -> None:
        """Sets the value directly, since the keys that a date picker takes depend on the locale."""
        self.driver.execute_script("document.getElementsByName(arguments[0])[0].value = arguments[1]", field, text)

    def mark(self) -> None:
        self.driver.execute_script("window.isMarked = true")

    def has_left_mark(self) -> bool:
        return self.driver.execute_script("return !window.isMarked && document.readyState === 'complete'")

    def leave_by(self, action) -> None:
        self.mark()
        action()
        wait_until(self.has_left_mark, "the next page is there")

    def click(self, selector: str) -> None:
        self.leave_by(self.find(selector).click)

    def follow(self, text: str) -> None:
        self.leave_by(self.driver.find_element(By.LINK_TEXT, text).click)

    def press(self, *keys: str) -> None:
        ActionChains(self.driver).send_keys(*keys).perform()

    def enter(self, text: str = "") -> None:
        self.leave_by(lambda: self.press(text + Keys.ENTER))

    def has_focus(self, selector: str) -> bool:
        return self.driver.execute_script("return document.activeElement.matches(arguments[0])", selector)

    def tab_to(self, selector: str) -> None:
        for _ in range(TABS_MAX):
            self.press(Keys.TAB)
            if self.has_focus(selector):
                assert self.driver.switch_to.active_element.value_of_css_property("outline-style") == "solid"
                return
        pytest.fail(f"Tab never reaches {selector}")

    def sign_in(self, token: str, path: str = "/") -> None:
        self.open(path)
        self.give_token(token)

    def give_token(self, token: str) -> None:
        self.fill("token", token)
        self.click("button")

    def query(self, sql: str, time: str = "", version: str = "") -> list[str]:
        for field, text in {"sql": sql, "time": time, "version": version}.items():
            self.fill(field, text)
        self.click(".primary")
        return self.texts("td")

    def requests(self) -> set[str]:
        """What was asked for since the last call."""
        events = (json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance"))
        return {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}

    def complaints(self) -> list[str]:
        """Script errors and breaches of the policy since the last call. A refusal's status is neither."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["source"] != "network"]


@contextmanager
def start_chromium(profile: Path, page_load_strategy: str = "normal"):
    program, driver = map(str, need("chromium"))
    options = webdriver.ChromeOptions()
    options.binary_location, options.page_load_strategy = program, page_load_strategy
    for flag in (*CHROMIUM_FLAGS, f"--user-data-dir={profile}"):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING", "performance": "ALL"})
    # With both paths given, Selenium downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        chromium.get("about:blank")
        yield chromium


def send(server: Server, path: str, form: dict[str, str] | None = None, **headers: str) -> Reply:
    """Posts the form, if there is one. Redirects are not followed."""
    headers = {header.replace("_", "-"): value for header, value in headers.items()}
    if form is None:
        return server.request("GET", path, None, headers)
    kind = {"content-type": "application/x-www-form-urlencoded"}
    return server.request("POST", path, urlencode(form), headers | kind)


def sign_in(server: Server, token: str) -> tuple[str, str]:
    """The cookie, and the csrf value of its forms."""
    cookie = send(server, "/sign-in", {"token": token}).headers["set-cookie"].partition(";")[0]
    return cookie, re.search(r'name="csrf" value="([^"]+)"', send(server, "/", cookie=cookie).text)[1]
