"""Runs a real OpenID Connect provider on loopback, and gets tokens from it as programs do."""

import base64
import hashlib
import json
import re
import socket
import subprocess
from http.cookiejar import CookieJar
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit
from urllib.request import HTTPCookieProcessor, HTTPRedirectHandler, ProxyHandler, build_opener

from harness import DEADLINE_SECONDS, wait_until
from peers import need

AUDIENCE = "urn:asofdb"
NEW_KEY = """const pair = require('crypto').generateKeyPairSync('rsa', {modulusLength: 2048});
             console.log(JSON.stringify(pair.privateKey.export({format: 'jwk'})))"""


def encoded(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


class Arrived(Exception):
    pass


class StopAtCallback(HTTPRedirectHandler):
    def redirect_request(self, request, reply, code, message, headers, url):
        if urlsplit(url).path == "/sign-in/callback":
            raise Arrived(url)
        return super().redirect_request(request, reply, code, message, headers, url)


class Provider:
    def __init__(self, folder: Path):
        [self.node], [self.modules] = need("node"), need("oidc-provider")
        self.file, self.log, self.process = folder / "provider.json", folder / "provider.log", None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.flags = ("--oidc-issuer", self.url, "--oidc-client-id", "asofdb")
        self.settings = {"keys": [], "accounts": {}, "present": None}

    def change(self, **settings) -> None:
        self.settings |= settings
        self.file.write_text(json.dumps(self.settings))

    def seat(self, subject: str, email: str, *groups: str, email_verified=True) -> None:
        """Says who signs on next."""
        account = {"email": email, "email_verified": email_verified, "groups": groups}
        self.change(present=subject, accounts=self.settings["accounts"] | {subject: account})

    def start_with_new_key(self) -> None:
        self.stop()
        self.change(keys=[json.loads(subprocess.check_output([self.node, "-e", NEW_KEY]))])
        script = Path(__file__).with_suffix(".mjs")
        with self.log.open("a") as log:
            command = [self.node, script, self.modules, str(self.port), self.file]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

        def listens() -> bool:
            assert self.process.poll() is None, self.log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(listens, "the identity provider listens")

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def browser(self):
        """Fetches pages with cookies, and stops where it would return to asofdb."""
        opener = build_opener(ProxyHandler({}), HTTPCookieProcessor(CookieJar()), StopAtCallback)

        def fetch(url: str, form: dict | None = None) -> str:
            with opener.open(url, form and urlencode(form).encode(), DEADLINE_SECONDS) as reply:
                return reply.read().decode()

        return fetch

    def token(self, **form: str) -> str:
        return json.loads(self.browser()(f"{self.url}/token", form))["access_token"]

    def machine_token(self, client: str, audience=AUDIENCE) -> str:
        return self.token(grant_type="client_credentials", client_id=client, client_secret="secret", resource=audience)

    def persons_token(self) -> str:
        """An access token, as a BI tool would get one."""
        own = {"client_id": "asofdb", "redirect_uri": "http://127.0.0.1/sign-in/callback", "resource": AUDIENCE}
        verifier = "v" * 43
        challenge = {
            "code_challenge": encoded(hashlib.sha256(verifier.encode()).digest()),
            "code_challenge_method": "S256",
        }
        try:
            page = self.browser()(f"{self.url}/auth?{urlencode(own | challenge)}&response_type=code&scope=openid+all")
        except Arrived as arrived:
            [code] = parse_qs(urlsplit(str(arrived)).query)["code"]
            return self.token(grant_type="authorization_code", code=code, code_verifier=verifier, **own)
        raise AssertionError(page)

    def confirm_device(self, url: str, code: str) -> None:
        fetch = self.browser()
        page = fetch(url)
        for more in ({}, {"confirm": "yes"}):
            [secret] = re.findall(r'name="xsrf" value="([^"]+)"', page)
            page = fetch(url, {"xsrf": secret, "user_code": code} | more)
