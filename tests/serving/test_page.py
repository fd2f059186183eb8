"""The page, in headless Chromium with a recording for a microphone."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from streamflow import Audio
from tests.models.bagel_fixtures import TINY

from .caller import RATE, silence
from .clerk import ANSWER, KEY

QUESTION = "What is the capital of France?"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
COLOURED_ROWS = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const rows = new Set();
  for (let at = 0; at < data.length; at += 4) {
    const channels = data.slice(at, at + 3);
    const row = Math.floor(at / 4 / canvas.width / devicePixelRatio / 22);
    if (data[at + 3] > 200 && Math.max(...channels) - Math.min(...channels) > 80) rows.add(row);
  }
  return rows.size;
}"""

expect.set_options(timeout=90_000)


@pytest.fixture
def visit(tmp_path):
    """The page must raise nothing, and load nothing from anywhere else."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "These tests need Chromium."
    problems = []
    with sync_playwright() as playwright, contextlib.ExitStack() as stack:

        def open_page(server, microphone=b""):
            Audio.from_pcm16(silence(0.5) + microphone + silence(2), RATE).save(
                recording := tmp_path / "said.wav"
            )
            fake = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
            fake.append(f"--use-file-for-fake-audio-capture={recording}%noloop")
            browser = stack.enter_context(
                playwright.chromium.launch(executable_path=chromium, args=OFFLINE + fake)
            )
            page = browser.new_page(viewport={"width": 880, "height": 560})
            page.on("pageerror", problems.append)
            page.on(
                "request",
                lambda request: request.url.startswith(server.url) or problems.append(request.url),
            )
            page.goto(server.url)
            return page

        yield open_page
    assert problems == []


def send(page, text):
    page.fill("#text", text)
    page.click("#send")


def test_a_spoken_turn(visit, voice, speech):
    page = visit(voice, speech(QUESTION))
    page.click("#talk")
    expect(page.locator("#transcript .user")).to_have_text(QUESTION)
    expect(page.locator("#transcript .assistant")).to_contain_text("Paris")
    expect(page.locator("#latency")).to_contain_text("first audio")
    page.wait_for_timeout(1000)
    assert page.locator("canvas").evaluate(COLOURED_ROWS) == 5  # four partitions, and the speakers


def test_typing_markup_a_voice_and_interrupting_by_voice_or_button(visit, office, speech):
    page = visit(office, speech("Wait, I have another question."))
    markup = "<img src=x onerror=alert(1)><b>hi</b>"
    page.select_option("#voice", "low")
    send(page, markup)
    expect(page.locator(".assistant")).to_have_text(ANSWER)
    expect(page.locator("#latency")).to_contain_text("first audio")
    # An answer of which no word was heard leaves the history, and there is less to recite.
    page.wait_for_timeout(1000)
    page.click("#stop")
    expect(page.locator(".assistant.cut")).not_to_contain_text("word19")
    send(page, "recite")
    expect(page.locator(".assistant").last).to_contain_text(markup)
    assert page.locator(".user").first.text_content() == markup
    assert page.locator("#transcript p *").count() == 0

    send(page, "ramble")
    expect(page.locator(".assistant").last).to_contain_text("on on on")
    page.click("#talk")
    expect(page.locator(".assistant").last).to_have_text(ANSWER)
    expect(page.locator(".assistant.cut").last).to_contain_text("on on")
    expect(page.locator("#problem")).to_be_hidden()


def test_the_page_asks_for_the_key(visit, guarded):
    page = visit(guarded)
    page.fill("#key", "barley")
    page.press("#key", "Enter")
    expect(page.locator("#problem")).to_contain_text("API key is missing or wrong")
    page.fill("#key", KEY)
    page.press("#key", "Enter")
    send(page, "Hi")
    expect(page.locator(".assistant")).to_have_text(ANSWER)


def test_the_image_tab_draws_and_edits(visit, bagel):
    page = visit(bagel)
    page.click("#show-images")
    expect(page.locator("#transcript")).to_be_hidden()
    page.fill("#prompt", "a red cat")
    page.select_option("#size", "48x48")
    page.click("#draw")
    expect(page.locator("#download")).to_be_visible()
    expect(page.locator("#picture")).to_have_js_property("naturalWidth", 48)
    page.select_option("#size", "auto")
    page.set_input_files("#photo", TINY / "wide.png")
    page.click("#draw")
    expect(page.locator("#picture")).to_have_js_property("naturalWidth", 64)
    expect(page.locator("#draw")).to_have_text("Draw")
    page.set_input_files("#photo", TINY / "vocab.json")
    page.click("#draw")
    expect(page.locator("#problem")).to_contain_text("The image is damaged")
