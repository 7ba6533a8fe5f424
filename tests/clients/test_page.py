"""The page at / in headless Chromium."""

import json
import re
import shutil

import pytest
from api import MODEL, REFERENCE, TINY, http_client, metric, wait_until
from playwright.sync_api import expect, sync_playwright

GREEDY = ["--override-generation-config", '{"temperature": 0}']
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b> &amp;'

expect.set_options(timeout=60_000)


# Not for the session: Playwright holds the thread's event loop while it runs.
@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as launched:
        yield launched


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page(viewport={"width": 900, "height": 600}) as opened:
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
    assert not errors


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def amend_requests(page, **fields):
    """Makes the model say what a test needs."""
    page.unroute_all()
    page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def test_a_chat_behind_a_key_and_a_root_path(serve, page, tmp_path):
    case = REFERENCE["sum_thinking"]
    reasoning, answer = case["output_text"].split("\n</think>\n\n")
    requests = []
    page.on("request", lambda request: requests.append(request))
    with serve(*TINY, *GREEDY, "--api-key", "secret", "--root-path", "/llm") as server:
        page.goto(f"{server.url}/llm/")
        for complaint, key in (("needs an API key", "guess"), ("key is wrong", "secret")):
            expect(page.get_by_role("alert")).to_contain_text(complaint)
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(page.get_by_role("heading")).to_have_text(f"Sluice {MODEL}")

        send(page, case["messages"][0]["content"])
        expect(page.locator("article small")).to_contain_text(f"{len(case['output_ids'])} tokens")
        expect(page.locator(".text")).to_have_text(answer)
        expect(page.get_by_text(reasoning)).to_be_hidden()
        page.get_by_text("Reasoning").click()
        expect(page.get_by_text(reasoning)).to_be_visible()

        send(page, "What is the capital of Japan?")
        expect(page.locator("article small").last).to_contain_text("tokens")
        page.screenshot(path=tmp_path / "page.png")
        page.get_by_text("New chat").click()
        send(page, "Hello")
        expect(page.locator("article small")).to_contain_text("tokens")
        sent = [request.post_data_json["messages"] for request in requests if request.method == "POST"]
        assert [len(messages) for messages in sent] == [1, 3, 1]
        assert sent[1][1] == {"role": "assistant", "content": answer}
        assert all(request.url.startswith(f"{server.url}/llm/") for request in requests)


def test_markup_stays_text_and_a_refusal_gives_the_message_back(server, page):
    page.goto(server.url)
    amend_requests(page, structured_outputs={"choice": [MARKUP]}, chat_template_kwargs={"enable_thinking": False})
    send(page, MARKUP)
    expect(page.locator("article small")).to_contain_text("tokens")
    expect(page.locator(".user, .text")).to_have_text([MARKUP, MARKUP])

    amend_requests(page, model=MARKUP)
    send(page, "Again")
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    expect(page.get_by_label("Message")).to_have_value("Again")
    assert (page.locator("article").count(), page.locator("img, b").count()) == (1, 0)


def test_figures_and_stop_work_during_a_torrent_of_tokens(serve, page):
    with serve(*TINY, "--max-num-seqs", 1) as server:
        page.goto(server.url)
        expect(page.locator("#running")).to_have_text("0")
        amend_requests(page, ignore_eos=True, n=100)
        send(page, "Tell me a story.")
        for figure, shown in (("running", "^1$"), ("waiting", r"^\d\d$"), ("speed", "^[1-9]"), ("cache", "[1-9]")):
            expect(page.locator(f"#{figure}")).to_have_text(re.compile(shown))
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("article small")).to_have_text("Stopped")
        wait_until(lambda: metric(http_client(server), "request_success_total", finished_reason="abort") > 0)
        expect(page.locator("#running")).to_have_text("0")


def test_only_the_servers_own_origin_is_let_in(serve):
    with serve(*TINY, "--allowed-hosts", "*", "box.example") as server:
        http = http_client(server)
        for host, origin, status in (
            ("localhost:8000", "http://localhost:8000", 200),
            ("192.0.2.1:8000", "http://192.0.2.1:8000", 200),
            ("box.example", "https://box.example", 200),
            ("localhost:8000", "http://localhost:3000", 403),
            ("rebound.example", "http://rebound.example", 403),
        ):
            assert http.get("/v1/models", headers={"Host": host, "Origin": origin}).status_code == status
