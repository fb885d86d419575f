"""The main flows in Firefox. Playwright drives only its own build, so this uses Selenium."""

import shutil
import sys

import pytest
from selenium import webdriver
from selenium.common.exceptions import WebDriverException
from selenium.webdriver import Keys
from selenium.webdriver.support.expected_conditions import alert_is_present
from selenium.webdriver.support.wait import WebDriverWait

from tests.browser.conftest import IN_A_WEEK


class Firefox(webdriver.Firefox):
    def until(self, condition):
        return WebDriverWait(self, 120, 0.3, [WebDriverException]).until(condition)

    def find(self, selector, text=""):
        def with_text(_):
            if self.execute_script("return document.readyState") != "complete":
                return None
            found = self.find_elements("css selector", selector)
            return next((each for each in found if text in each.text), None)

        return self.until(with_text)

    def confirm(self):
        dialog = self.until(alert_is_present())
        question = dialog.text
        dialog.accept()
        return question


@pytest.fixture
def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr") or shutil.which("firefox")
    options.add_argument("-headless")
    options.unhandled_prompt_behavior = "ignore"
    # It is to reach nothing but the test's own server.
    options.set_preference("network.dns.disabled", True)
    # Spare processes and painting take most of its CPU time.
    options.set_preference("dom.ipc.processPrelaunch.enabled", False)
    options.set_preference("layout.frame_rate", 5)
    with Firefox(
        options, webdriver.FirefoxService(f"{sys.prefix}/geckodriver/bin/geckodriver")
    ) as it:
        yield it


@pytest.mark.timeout(600)
def test_signing_in_deciding_editing_following_a_log_and_cancelling(firefox, server):
    victor = server.as_person("victor")
    for hours in (5000, 1):
        victor.request_time(hours, IN_A_WEEK, "a deadline")
    script = "seq 200; until [ -e go ]; do sleep 0.1; done; echo later; exec sleep 600"
    job = victor.submit(["sh", "-c", script], directory=server.folder, resumable=False)

    firefox.get(f"{server.url}/budgets?x=1#requests")
    firefox.find("[name=token]").send_keys(server.token_of("maria"), Keys.ENTER)
    firefox.find("#decline-2 [name=reason]").send_keys("No time to spare", Keys.ENTER)
    firefox.find("[role=status]", "was declined")
    firefox.find("#request-2", "Declined by maria")
    firefox.find("#approve-1 button").click()
    assert firefox.confirm().startswith("Only about")
    firefox.find("[role=status]", "was approved")
    firefox.find("#grants", "of 5,000 GPU-hours")

    firefox.find("[aria-label='Edit olmo']").click()
    share = firefox.find("[name='share:olmo/evals']")
    share.send_keys("x")
    firefox.find("[name=reason]").send_keys("fewer evals")
    firefox.find("button", "Save").click()
    firefox.find("[name='share:olmo/evals'] + output")
    share.send_keys(Keys.BACKSPACE * 3, "25")
    firefox.find("button", "Save").click()
    firefox.find("#changes", "maria: fewer evals")

    firefox.get(f"{server.url}/jobs/{job.id}")
    firefox.find("#log", "200")
    length, cancel = firefox.find("[name=length]"), firefox.find("#cancel button")
    length.send_keys("3h")
    (server.folder / "go").touch()
    firefox.find("#log", "later")
    assert (length.get_property("value"), firefox.switch_to.active_element) == ("3h", length)
    cancel.click()
    firefox.confirm()
    firefox.find("[role=status]", "was cancelled")
    firefox.find("button", "Sign out").click()
    firefox.find("[name=token]")
