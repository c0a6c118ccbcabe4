import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    """It closes with the module, since Playwright's event loop would disturb later tests of async code."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
