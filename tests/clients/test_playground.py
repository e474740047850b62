"""The playground in Chromium, against real weights."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from conftest import API_KEY
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        assert chromium, "these tests need chromium on the PATH"
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, real_model_url):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Policy" in message.text and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(real_model_url) or errors.append(request.url))
    page.goto(real_model_url)
    expect(page.locator("#model")).to_contain_text("Enter an API key")
    page.get_by_label("API key").fill(API_KEY)
    page.keyboard.press("Tab")
    expect(page.locator("#model")).to_have_text("local")
    yield page
    context.close()
    assert errors == []


def run_request(page):
    page.keyboard.press("Control+Enter")
    expect(page.locator("#finish")).not_to_have_text("–")  # noqa: RUF001
    expect(page.locator("#run")).to_have_text("Run")
    return page.locator("#output").text_content()


@pytest.mark.parametrize("example", ["Cascade", "Routing", "Cycle", "Pricing"])
def test_each_example_runs_by_keyboard(page, example):
    for _ in range(4):
        if page.evaluate("document.activeElement.textContent") != example:
            page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name=example)).to_have_attribute("aria-pressed", "true")
    output = json.loads(run_request(page))
    assert list(output) == json.loads(page.locator("#schema").input_value())["required"]
    assert page.locator("#fields li").count() >= len(output)
    assert 0 < page.locator("#output .forced").count() < page.locator("#output .token").count()
    assert page.locator("#fields .option.selected").count() > 0 or example == "Pricing"
    for selector in ["#first-token", "#rate", "#per-pass"]:
        assert float(page.locator(selector).text_content().split()[0]) > 0


def test_schema_error_location_is_selected(page):
    for schema, location, expected_selection in [
        ('{"properties": {\n  "a/b": {"pattern": "[a"}}}', "Line 2, column 22", '"[a"'),
        ('{"type":\n\n  integer}', "Line 3, column 3", "i"),
    ]:
        page.locator("#schema").fill(schema)
        page.get_by_role("button", name=location).click()
        assert (
            page.locator("#schema").evaluate("e => e.value.slice(e.selectionStart, e.selectionEnd)")
            == expected_selection
        )


def test_output_is_escaped_and_fits_mobile_viewport(page):
    page.set_viewport_size({"width": 360, "height": 700})
    markup = "<img src=x onerror=alert(1)><b>" + "w" * 60 + "🦀"
    schema = {"type": "object", "properties": {markup: {"enum": [markup, "<i>"]}}, "required": [markup]}
    page.locator("#schema").fill(json.dumps(schema))
    assert list(json.loads(run_request(page))) == [markup]
    expect(page.locator("#fields")).to_contain_text(markup)
    assert page.locator("img, b, i").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_limits_and_errors_are_shown(page):
    page.get_by_label("Max tokens").fill("30")
    assert not run_request(page).endswith("}")
    page.get_by_label("Close at the limit").check()
    page.get_by_label("Max tokens").fill("2")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("`max_model_len` leave 2")
    page.get_by_label("Max tokens").fill("30")
    assert "needs_reply" in json.loads(run_request(page))
    expect(page.locator("#fields")).to_contain_text("not a free choice")


def test_copied_snippets_reproduce_output(page):
    page.get_by_label("Content").last.fill("It's $HOME `id` \\ \"null\" '''\né")
    page.locator("#schema").fill('{"const": {"it\'s\\n": 12345678901234567890, "1": "\\\\"}}')
    output = run_request(page)
    assert "12345678901234567890" in output
    for language, command in [("curl", ["bash", "-c"]), ("Python", [sys.executable, "-c"])]:
        page.get_by_role("button", name=f"Copy as {language}").click()
        expect(page.locator("#copied")).to_have_text("Copied.")
        code = page.evaluate("navigator.clipboard.readText()")
        assert API_KEY not in code
        stdout = subprocess.check_output(
            [*command, code], env=os.environ | {"VLLM_API_KEY": API_KEY}, text=True
        )
        assert output in (
            json.loads(stdout)["choices"][0]["message"]["content"] if language == "curl" else stdout
        )


def test_background_follows_color_scheme(page):
    def get_brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0])

    assert get_brightness("dark") < 64 < 192 < get_brightness("light")
