"""The page, in headless Chromium.

All but one test give it the microphone, speakers and clock of `page_stand_ins.js`.
"""

import base64
import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from streamflow import Audio
from tests.helpers import eventually
from tests.models.bagel_fixtures import TINY

from .caller import RATE, of_type, silence
from .clerk import ANSWER, KEY, LEAD_SECONDS

QUESTION = "What is the capital of France?"
STAND_INS = Path(__file__).with_name("page_stand_ins.js")
TIMEOUT_MS = 90_000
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
    if (data[at + 3] <= 200) continue;
    const channels = data.slice(at, at + 3);
    const row = Math.floor(at / 4 / canvas.width / devicePixelRatio / 22);
    if (Math.max(...channels) - Math.min(...channels) > 80) rows.add(row);
  }
  return rows.size;
}"""

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser(tmp_path_factory, speech):
    """Its own microphone asks the question again and again, in real time."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "These tests need Chromium."
    recording = tmp_path_factory.mktemp("microphone") / "question.wav"
    Audio.from_pcm16(speech(QUESTION) + silence(1), RATE).save(recording)
    microphone = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={recording}",
    ]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=OFFLINE + microphone) as browser,
    ):
        yield browser


@pytest.fixture
def visit(browser, office):
    """The page must raise nothing, and load nothing from anywhere else.

    It takes `office` so that the page has closed before that is audited.
    """
    problems = []
    with contextlib.ExitStack() as stack:

        def open_page(server, stand_ins=True):
            # At this scale even the shortest step fills a whole pixel of the timeline.
            page = browser.new_page(viewport={"width": 880, "height": 560}, device_scale_factor=2)
            stack.enter_context(page)
            page.set_default_timeout(TIMEOUT_MS)
            if stand_ins:
                page.add_init_script(path=STAND_INS)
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


def talk(page, pcm):
    page.evaluate("pcm => (standIn.microphone = pcm)", base64.b64encode(pcm).decode())
    page.click("#talk")


def play_a_second(page):
    """Of the latest answer, once it has all come or is far ahead."""
    has_come = f"standIn.answer.done || standIn.answer.seconds > {LEAD_SECONDS}"
    assert eventually(lambda: page.evaluate(has_come))
    page.evaluate("standIn.seconds += 1")


def test_a_spoken_turn(visit, voice, speech):
    said = silence(0.3) + speech(QUESTION) + silence(0.8)
    page = visit(voice)
    talk(page, said)
    expect(page.locator("#transcript .user")).to_have_text(QUESTION)
    expect(page.locator("#transcript .assistant")).to_contain_text("Paris")
    expect(page.locator("#latency")).to_contain_text("first audio")
    play_a_second(page)
    # Four partitions, and the speakers.
    assert eventually(lambda: page.locator("canvas").evaluate(COLOURED_ROWS) == 5)

    appended = of_type(page.evaluate("standIn.sent"), "input_audio_buffer.append")
    sent = b"".join(base64.b64decode(event["audio"]) for event in appended)
    assert len(sent) > len(said) - len(silence(0.3))
    np.testing.assert_allclose(
        np.frombuffer(sent, np.int16), np.frombuffer(said[: len(sent)], np.int16), atol=1
    )


def test_the_browsers_own_microphone_is_heard(visit, office):
    """A busy machine drops samples, so no particular sound is expected."""
    page = visit(office, stand_ins=False)
    page.click("#talk")
    expect(page.locator(".user", has_text="sound").first).to_be_attached()


def test_typing_markup_a_voice_and_interrupting_by_voice_or_button(visit, office, speech):
    page = visit(office)
    markup = "<img src=x onerror=alert(1)><b>hi</b>"
    page.select_option("#voice", "low")
    send(page, markup)
    expect(page.locator(".assistant")).to_have_text(ANSWER)
    expect(page.locator("#latency")).to_contain_text("first audio")
    play_a_second(page)
    page.click("#stop")
    expect(page.locator(".assistant.cut")).to_have_text("word0 word1 word2 word3")
    send(page, "recite")
    expect(page.locator(".assistant").last).to_contain_text(markup)
    assert page.locator(".user").first.text_content() == markup
    assert page.locator("#transcript p *").count() == 0

    send(page, "ramble")
    expect(page.locator(".assistant").last).to_contain_text("on on on")
    play_a_second(page)
    talk(page, speech("Wait, I have another question.") + silence(0.8))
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
    expect(page.locator("#draw")).to_have_text("Draw")  # until then a click would stop it
    page.select_option("#size", "auto")
    page.set_input_files("#photo", TINY / "wide.png")
    page.click("#draw")
    expect(page.locator("#picture")).to_have_js_property("naturalWidth", 64)
    expect(page.locator("#draw")).to_have_text("Draw")
    page.set_input_files("#photo", TINY / "vocab.json")
    page.click("#draw")
    expect(page.locator("#problem")).to_contain_text("The image is damaged")
