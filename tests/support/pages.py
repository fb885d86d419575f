"""Steps that browser tests share."""

PHONE = {"viewport": {"width": 375, "height": 600}}


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def answer_dialogs(page, accept):
    asked = []
    page.on("dialog", lambda d: (asked.append(d.message), d.accept() if accept[0] else d.dismiss()))
    return asked


def problem_beside(field):
    return field.locator("xpath=following-sibling::output")


def next_refresh(page):
    """Wait until one has been applied: the next is fetched only after that."""
    for _ in range(2):
        page.wait_for_event("response", lambda response: response.url == page.url)
