"""The page in Chromium. It is one test, since starting a browser is most of its time."""

import json
import re
import shutil
from array import array

import pytest
from playwright.async_api import async_playwright, expect

from farspan.parser_service.engine.dialects import DIALECTS
from tests.support.byte_tokenizer import END, THINK, UNTHINK, write_byte_tokenizer
from tests.support.programs import require
from tests.support.scripted import HANG, PAUSE, scripted_stack, until

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKDOWN = b"""## Rivers
The **Nile** is *long*: see [a map](https://example.com/map) and `len(nile)`.

1. Nile
   - White
2. Amazon

| River | km |
|---|---|
| Nile | 6650 |

```python
print("<b>")  # a tag
```
<img src=x onerror="document.title='ran'"> [click](javascript:alert(1)) ![picture](https://example.com/a.png)"""
PASTE = """async (element) => {
  const canvas = new OffscreenCanvas(32, 32);
  canvas.getContext("2d");
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([await canvas.convertToBlob()], "a.png", { type: "image/png" }));
  element.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


async def say(page, text):
    await expect(page.locator("#send")).to_have_text("Send")
    await page.fill("#message", text)
    await page.press("#message", "Enter")


async def enter_the_key(page):
    for key, complaint in (("wrong", ""), ("sesame", "That key was refused.")):
        await expect(page.locator("#key-error")).to_have_text(complaint)
        await page.fill("#key", key)
        await page.press("#key", "Enter")
    await expect(page.locator("#status")).to_have_text("tiny")


async def chat_and_replay(page, worker):
    worker.script, worker.is_paused = [THINK, *b"Hmm", UNTHINK, *MARKDOWN[:9], PAUSE, *MARKDOWN[9:], END], True
    await page.click("#show-settings")
    await page.get_by_label("Temperature").fill("0.25")
    await say(page, "Name a <river>.")
    reply = page.locator(".reply").first
    await expect(reply.locator("h3")).to_have_text("Rivers")  # while the rest has yet to be generated
    worker.resume()
    await expect(reply.locator("footer")).to_contain_text(re.compile(r"tokens/s.*0 of \d+ cached"))
    shown = {"strong": "Nile", "em": "long", "ol ul li": "White", "td:last-child": "6650", "pre .string": '"<b>"'}
    for selector, text in (shown | {".reasoning div": "Hmm"}).items():
        await expect(reply.locator(selector)).to_have_text(text)
    await expect(reply.locator(".reasoning div")).to_be_hidden()
    await expect(reply).to_contain_text("<img src=x onerror=")
    links = await reply.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert links == ["https://example.com/map", "https://example.com/a.png"]
    assert not await reply.locator("img").count() and await page.title() == "Farspan"

    await page.get_by_text("Replay with this seed").click()
    await expect(page.get_by_text("Replay: identical")).to_be_visible()
    first, second = worker.requests
    assert first.sampling == second.sampling and first.sampling.temperature == 0.25


async def call_a_tool_and_stop(page, stack):
    stack.worker.script = [*DIALECTS["minimax_m3"].write_calls([("weather", {"city": "Oslo"})]).encode(), END]
    await page.get_by_label("Tools").fill(json.dumps([{"type": "function", "function": {"name": "weather"}}]))
    await say(page, "Weather?")
    await expect(page.locator(".reply").last).to_contain_text(re.compile("Tool call: weather.*Oslo"))
    stack.worker.script = [*b"Snow", HANG]
    await say(page, "Cold.")
    await expect(page.locator(".reply").last).to_contain_text("Snow")
    prompt = bytes(token for token in array("I", stack.worker.requests[-1].prompt_token_ids) if token < 256)
    assert re.search(b"Hmm.*Oslo.*tool:Cold", prompt, re.DOTALL)
    await page.click("#send")
    await until(lambda: not stack.worker.running)


async def paste_an_image(page):
    await page.click("#new-chat")
    await page.locator("#message").evaluate(PASTE)
    await expect(page.locator("#attachments img")).to_be_visible()
    async with page.expect_request("**/completions") as sent:
        await say(page, "What is this?")
    [message] = (await sent.value).post_data_json["messages"]
    assert message["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    await expect(page.locator(".reply .error")).to_contain_text("image")  # this checkpoint has no image processor
    await expect(page.locator("#message")).to_have_value("What is this?")


async def look_at_the_other_views(page, stack):
    await page.set_viewport_size({"width": 360, "height": 700})
    for tab, text in (("Connect", stack.gateway.http_url), ("Live", "4 requests"), ("Requests", "Shorter than a")):
        await page.get_by_role("link", name=tab).click()
        await expect(page.locator("section:visible")).to_contain_text(text)
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360
    await page.locator(".request summary").first.click()
    await expect(page.locator(".stage:visible")).to_contain_text(["preprocess", "route", "queue", "prefill", "decode"])
    await page.get_by_role("link", name="Live").click()
    await stack.stop("worker")
    await expect(page.locator(".worker .health")).to_have_text("down")


@pytest.mark.slow
async def test_the_page(tmp_path):
    require("chromium")
    (write_byte_tokenizer(tmp_path) / "config.json").write_text('{"model_type": "minimax_m3_vl"}')
    expect.set_options(timeout=60_000)
    async with scripted_stack(tmp_path, has_tower=True, api_key="sesame") as stack, async_playwright() as driver:
        stack.worker.tokens_per_step = 50
        browser = await driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page, errors, urls = await browser.new_page(), [], []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        await page.goto(stack.gateway.http_url)
        await enter_the_key(page)
        await chat_and_replay(page, stack.worker)
        await call_a_tool_and_stop(page, stack)
        await paste_an_image(page)
        await look_at_the_other_views(page, stack)
        await browser.close()
    assert not [error for error in errors if not re.search("status of 40[01]", error)]
    assert all(url.startswith((stack.gateway.http_url, "data:")) for url in urls)
