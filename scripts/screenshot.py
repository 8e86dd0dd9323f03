"""Takes the README's picture of the page, with a real model whose engine is killed during the reply.

python -m scripts.screenshot [FOLDER]    # FOLDER also gets the dark page, and the page on a phone
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from playwright.sync_api import Page, expect

from tests.support.browser import chromium
from tests.support.server import Server

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOPICS = ("tides", "bread", "chess", "comets", "bees", "bridges")
expect.set_options(timeout=120_000)


def ask_beside(server: Server, delay: float, topic: str) -> None:
    time.sleep(delay)
    messages = [{"role": "user", "content": f"Write a long essay on {topic}."}]
    body = {"messages": messages, "max_tokens": 700, "ignore_eos": True, "temperature": 1}
    server.call("/v1/chat/completions", body)


def chat_across_a_kill(server: Server, page: Page) -> None:
    page.get_by_label("Message").fill("Explain in one paragraph why the sky is blue.")
    page.keyboard.press("Enter")
    expect(page.locator(".assistant .text")).to_contain_text("light")
    server.engine().kill()
    expect(page.locator("#incidents li")).to_contain_text("Replaced")
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def main(folder: str = "") -> None:
    greedy = "--override-generation-config.temperature=0"
    with Server(MODEL, greedy) as server, chromium() as browser, ThreadPoolExecutor(len(TOPICS)) as pool:
        page = browser.new_page(viewport={"width": 1200, "height": 720}, device_scale_factor=1.5)
        page.goto(f"http://127.0.0.1:{server.port}/")
        for place, topic in enumerate(TOPICS):
            pool.submit(ask_beside, server, 6 * place, topic)
        page.wait_for_timeout(36_000)
        chat_across_a_kill(server, page)
        page.wait_for_timeout(3000)
        page.screenshot(path=Path(__file__).parents[1] / "docs/page.png")
        if folder:
            page.emulate_media(color_scheme="dark")
            page.screenshot(path=Path(folder) / "dark.png")
            page.set_viewport_size({"width": 375, "height": 700})
            page.screenshot(path=Path(folder) / "phone.png", full_page=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
