"""The dashboard in headless Chromium, against a real node and one real job."""

import copy
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from node.client.http import NodeClient
from node.store.home import Home
from protocol.money import short_address
from tests.adversaries.conduct import set_conduct
from tests.driver import call_json, paid
from tests.end_to_end.network import TIMEOUT_S, run

pytestmark = pytest.mark.full

STEPS = 200
FILE_NAME = "<img src=x onerror=alert(1)>.jsonl"
MARKUP = "\"'><img src=x onerror=alert(1)><script>alert(2)<\\script>"
# The node's own words and numbers. Any other string could come from a peer or a file.
OWN_FIELDS = {"state", "phase", "verdict", "outcome", "vote", "standing", "mode", "key", "job"}
OWN_FIELDS |= {"purpose", "role", "conduct"}
QUIET = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
NOTE_EACH_CURVE = """() => {
  window.curves = [];
  const drawn = () => document.querySelector("polyline.raw")?.points.length ?? 0;
  new MutationObserver(() => curves.push(drawn()))
    .observe(document.body, {subtree: true, childList: true, attributes: true});
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need `chromium` on PATH."
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@contextmanager
def tab(browser, link, *, expected_errors=(), **options):
    """Fails if the page complains, opens a dialog, or asks anything of another origin."""
    errors, requests = [], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("dialog", lambda dialog: (errors.append("a dialog"), dialog.dismiss()))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        page.unroute_all(behavior="ignoreErrors")
    assert [each for each in errors if not any(x in each for x in expected_errors)] == []
    assert {urlsplit(url).netloc for url in requests} - {""} == {urlsplit(link).netloc}


def link_to(home):
    return call_json("dashboard", "--home", home)["url"]


@pytest.fixture(scope="module")
def watched(network, browser, tmp_path_factory):
    """A job that was watched, in a page never reloaded, from before its first step to its end."""
    own = copy.copy(network)
    own.examples = shutil.copy(network.examples, tmp_path_factory.mktemp("data") / FILE_NAME)
    link = link_to(network.home)
    with tab(browser, link) as page:
        page.goto(link)
        job = own.submit("--steps", STEPS, stalls=True)
        page.locator(f"#job-{job['job']}").click()
        expect(page.locator("[aria-current=step]")).to_contain_text("Training")
        expect(page.locator("#curve")).to_contain_text("starts with the first step")
        page.evaluate(NOTE_EACH_CURVE)
        set_conduct(network.folder)
        expect(page.locator("#receipt")).to_contain_text("Verified", timeout=1000 * TIMEOUT_S)
        curves = [count for count in page.evaluate("curves") if count]
        cards = {x.get_attribute("id"): x.inner_text() for x in page.locator(".card").all()}
        tiles = page.locator(".tiles").inner_text()
    job = network.outcome(job)
    job_link = f"{link.split('#')[0]}#/jobs/{job['job']}"
    return SimpleNamespace(
        job=job, link=link, job_link=job_link, curves=curves, cards=cards, tiles=tiles
    )


def open_job(page, watched):
    page.goto(watched.link)
    expect(page).not_to_have_url(re.compile("token="))  # Until then the page has not read it.
    page.goto(watched.job_link)
    expect(page.locator(f"#detail-{watched.job['job']} #receipt .badge")).to_be_visible()


def test_the_curve_grows_while_the_job_trains(network, watched):
    lines = NodeClient(Home(network.home)).get(f"/jobs/{watched.job['job']}/lines")["lines"]
    assert watched.curves == sorted(watched.curves)
    assert len(set(watched.curves)) >= 3
    assert watched.curves[-1] == sum(line["loss"] is not None for line in lines)


def test_a_job_is_told_from_bid_to_payment(network, watched):
    job, cards = watched.job, watched.cards
    assert re.search("Posted.*Chose.*Step.*drawn.*Verdict.*Settled", cards["timeline"], re.DOTALL)
    assert job["choices"][-1]["why"] in cards["trainer"]
    assert all(short_address(vote["verifier"]) in cards["votes"] for vote in job["votes"])
    assert "Matches" in cards["votes"]
    assert "Winning bid" in cards["payments"]
    assert f"from {job['loss_before']:.3f}" in watched.tiles
    cost = (paid(job, "trainer", "base", "bonus") + paid(job, "verifier", "fee")) / 1e18
    assert float(re.search(r"Cost\s+([\d.]+)", watched.tiles)[1]) == pytest.approx(cost, rel=0.01)
    verified = network.ask("verify", job["result"])
    assert all(point in cards["receipt"] for point in verified["checked"] + verified["not_seen"])


def test_a_long_job_that_is_cancelled_shows_its_rounds_and_one_curve(network, browser):
    link = link_to(network.home)
    with tab(browser, link) as page:
        page.goto(link)
        job = network.submit("--steps", 12, "--rounds", 3, stalls=True)
        page.locator(f"#job-{job['job']}").click()
        expect(page.locator("#rounds")).to_contain_text("Under way")
        set_conduct(network.folder, stalls_from_step=4)
        expect(page.locator("#timeline")).to_contain_text(
            "Task 2 of 3: The trainer locked its bond"
        )
        network.ask("cancel", job["job"])
        set_conduct(network.folder)
        expect(page.locator("#receipt")).to_contain_text("Verified")
        expect(page.locator("#rounds")).to_contain_text("2 of 3 have a checkpoint")
        expect(page.locator(".alert")).to_contain_text("at step 8, as it was cancelled")
        assert page.locator("polyline.raw").evaluate("line => line.points.length") == 8


def test_a_changed_adapter_does_not_verify(browser, watched, tmp_path):
    adapter = f"{watched.job['result']}/adapter_model.safetensors"
    kept = shutil.copy(adapter, tmp_path)
    try:
        os.truncate(adapter, 100)
        with tab(browser, watched.link) as page:
            open_job(page, watched)
            expect(page.locator("#receipt")).to_contain_text("Does not verify")
            expect(page.locator("#receipt")).to_contain_text("safetensors has been changed")
    finally:
        shutil.copy(kept, adapter)


def test_peers_and_evidence_are_reached_by_keyboard_on_a_narrow_screen(browser, watched):
    trainer, narrow = watched.job["trainer"], {"width": 360, "height": 700}
    with tab(browser, watched.link, viewport=narrow, color_scheme="dark") as page:

        def fits():
            return page.evaluate("document.documentElement.scrollWidth") <= narrow["width"]

        open_job(page, watched)
        curve = page.get_by_role("slider")
        curve.press("Home")
        curve.press("ArrowRight")
        with page.expect_response("**/jobs"):  # Drawing again does not take the focus away.
            expect(curve).to_have_attribute("aria-valuenow", "2")
        expect(curve).to_be_focused()
        assert fits()

        page.get_by_role("link", name="Peers").press("Enter")
        expect(page.locator("#connected")).to_contain_text(short_address(trainer))
        page.locator("#trainers").get_by_role("link", name=short_address(trainer)).press("Enter")
        evidence = page.locator("#evidence tr", has_text=watched.job["task"][2:10])
        expect(evidence).to_contain_text(re.compile("Delivered.*This node"))
        assert fits()


def test_a_trainer_sees_its_earnings_and_stake(network, browser, watched):
    link = link_to(network.folder / "trainer")
    with tab(browser, link) as page:
        page.goto(link)
        expect(page.get_by_role("heading", name="No jobs yet")).to_be_visible()
        page.get_by_role("link", name="Wallet", exact=True).click()
        net = page.locator("#tasks tr", has_text=watched.job["task"][2:10]).locator(
            ".signed .money"
        )
        earned = paid(watched.job, "trainer", "base", "bonus") / 1e18
        assert float(net.get_attribute("title")) == pytest.approx(earned)
        expect(page.locator("#stakes")).to_contain_text(re.compile("Training.*Active"))


def _poisoned(value, field=None):
    if isinstance(value, dict):
        own = OWN_FIELDS | {key.removesuffix("_wei") for key in value if key.endswith("_wei")}
        return {key: x if key in own else _poisoned(x, key) for key, x in value.items()}
    if isinstance(value, list):
        if field == "notes" and not value:
            value = ["a note"]
        return [_poisoned(each, field) for each in value]
    return f"{value}\u202e\x1b{MARKUP}" if isinstance(value, str) else value


def test_hostile_text_stays_text(network, browser, watched):
    def poison(route):
        if "/lines" in route.request.url and watched.job["job"] not in route.request.url:
            return route.continue_()  # It might be a long poll.
        return route.fulfill(json=_poisoned(route.fetch().json()))

    def check(*selectors):
        for selector in selectors:
            expect(page.locator(selector)).to_contain_text(f"\ufffd\ufffd{MARKUP}")
        assert page.locator("main img, body script, [onerror]").count() == 0
        assert not re.search("[\u202e\x1b]", page.content())

    with tab(browser, watched.link) as page:
        page.route("**/api/v1/**", poison)
        open_job(page, watched)
        expect(page.locator("h1")).to_contain_text(FILE_NAME)
        check(".jobs", ".heading", "#votes", "#receipt", "#trainer", "#timeline", "#recipe")
        page.goto(watched.job_link.split("#")[0] + f"#/peers/{watched.job['trainer']}")
        check("#evidence", "#connected", "#own")
    link = link_to(network.folder / "verifier-1")
    with tab(browser, link) as page:
        page.route("**/api/v1/**", poison)
        page.goto(link)
        page.get_by_role("link", name="Wallet", exact=True).click()
        check(".heading", "#stakes")


def test_the_command_opens_the_page_and_the_token_leaves_the_address_bar(
    network, browser, tmp_path
):
    opener, opened = tmp_path / "browser", tmp_path / "opened"
    opener.write_text(f'#!/bin/sh\nprintf %s "$1" > {opened}\n')
    opener.chmod(0o700)
    finished = run("dashboard", "--home", network.home, env=os.environ | {"BROWSER": str(opener)})
    link, token = finished.stdout.strip(), (network.home / "api.token").read_text().strip()
    assert link.endswith(f"/#token={token}")
    assert token not in opened.read_text()
    assert Path(urlsplit(opened.read_text()).path).stat().st_mode & 0o077 == 0

    with tab(browser, link) as page:
        page.goto(opened.read_text(), wait_until="commit")
        expect(page.locator(".node-status")).to_contain_text("Block")
        assert page.url == link.split("#")[0]
        page.reload()
        expect(page.locator(".node-status")).to_contain_text("Block")


def test_the_page_explains_a_missing_token_a_wrong_one_and_a_silent_node(browser, watched):
    bare = watched.link.split("#")[0]
    with tab(browser, bare, expected_errors=("401", "ERR_CONNECTION_REFUSED")) as page:
        page.goto(bare)
        expect(page.locator("main")).to_contain_text(re.compile("needs the.*peertune dashboard"))
        page.goto(f"{bare}#token=wrong")
        expect(page.locator("h1")).to_have_text("The node refused this token")
        open_job(page, watched)
        page.route("**/api/v1/**", lambda route: route.abort("connectionrefused"))
        expect(page.get_by_role("status")).to_contain_text("The node is not answering")
        expect(page.locator("#votes")).to_be_visible()
        page.unroute("**/api/v1/**")
        expect(page.get_by_role("status")).to_be_empty()
