"""Headless Chromium, which can reach nothing but loopback."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.programs import program


@contextmanager
def chromium():
    path = program("chromium", "chromium-browser", "google-chrome")
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        try:
            yield browser
        finally:
            browser.close()
