import pytest


@pytest.fixture
def visit(browser):
    """Opens a file in a new tab, offline. Any error, alert or request for something else fails the test.

    The test runs in Chromium and in Firefox. See `browser` and `download` in tests/conftest.py.
    """
    context, opened, trouble = browser.new_context(offline=True), set(), []

    def note_request(request):
        if request.url.partition("#")[0] not in opened and not request.url.startswith(("data:", "blob:")):
            trouble.append(request.url)

    def open_tab(path, width=1280, script=None, height=800):
        opened.add(path.as_uri())
        tab = context.new_page()
        tab.set_viewport_size({"width": width, "height": height})
        tab.on("request", note_request)
        tab.on("pageerror", lambda error: trouble.append(error))
        tab.on("console", lambda message: trouble.append(message.text))
        tab.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        if script:
            tab.add_init_script(script)
        tab.goto(path.as_uri())
        return tab

    yield open_tab
    context.close()
    assert trouble == []
