"""Page object and in-process server for tests of the review page in Chromium."""

import threading
from contextlib import contextmanager

from playwright.sync_api import expect
from review_client import ReviewClient
from werkzeug.serving import make_server

expect.set_options(timeout=30_000)

LAPTOP_VIEWPORT = {"width": 1366, "height": 768}
PHONE_VIEWPORT = {"width": 360, "height": 700}
TOOL_KEYS = {
    "object": "o",
    "background": "b",
    "add": "r",
    "delete": "d",
    "relabel": "l",
    "split": "s",
    "join": "j",
}


class ReviewTab:
    """Page object of one browser tab. Indexing it by an element's ID returns that element's locator."""

    def __init__(self, page, url):
        self.page = page
        self.keyboard = page.keyboard
        self.mouse = page.mouse
        page.goto(url)
        page.wait_for_selector(".card")
        page.select_option("#order", "index")
        page.evaluate("document.activeElement.blur()")

    def __getitem__(self, element_id):
        return self.page.locator(f"#{element_id}")

    def locate_card(self, name):
        return self.page.locator(".card", has=self.page.get_by_text(name, exact=True))

    def expect_listed_images(self, *names):
        expect(self.page.locator(".card bdi")).to_have_text(list(names))

    def expect_message(self, text):
        expect(self.page.locator("#message:visible")).to_contain_text(text)

    def expect_error(self, text):
        expect(self.page.locator("#message.error:visible")).to_contain_text(text)

    def expect_open_image(self, name):
        expect(self.page.locator("#image-name:visible")).to_have_text(name)
        self.wait_until_idle()

    def wait_until_idle(self):
        """Wait until the page's action queue is empty."""
        self.page.evaluate("""async () => {
            const { createIdleCheck } = await import("/static/actions.js");
            do await new Promise((resolve) => setTimeout(resolve, 5)); while (!createIdleCheck()());
        }""")

    def freeze_clock(self):
        """Make every repeated press a double press, regardless of the machine's speed."""
        self.page.evaluate("() => { performance.now = () => 0 }")

    def open_image(self, name):
        self.locate_card(name).click()
        self.expect_open_image(name)

    def to_screen_point(self, x, y):
        """Return the screen coordinates of the center of image pixel (x, y)."""
        script = "([x, y]) => new DOMPoint(x + .5, y + .5).matrixTransform(canvas.getScreenCTM()).toJSON()"
        point = self.page.evaluate(script, [x, y])
        return point["x"], point["y"]

    def draw_stroke(self, stroke):
        """Drag from the stroke's first point to its last, and wait for the server's response."""
        self.keyboard.press(TOOL_KEYS[stroke["brush"]])
        self.mouse.move(*self.to_screen_point(*stroke["points"][0]))
        self.mouse.down()
        self.mouse.move(*self.to_screen_point(*stroke["points"][-1]), steps=2)
        self.mouse.up()
        expect(self["stroke-previews"].locator("polyline")).to_have_count(0)

    def use_tool(self, tool_name, points):
        self.draw_stroke({"brush": tool_name, "points": points})
        self.wait_until_idle()

    def send_key_and_wait(self, key):
        self.keyboard.press(key)
        self.wait_until_idle()

    def propagate_corrections(self):
        """Click Apply, and wait for the propagation to end."""
        self["apply"].click()
        self.wait_until_idle()
        expect(self["apply"]).to_be_enabled()

    def get_contour(self):
        """Return the SVG path data of the displayed mask."""
        return self["contour"].get_attribute("d")

    @contextmanager
    def suspend_image_request(self):
        """Delay the next request for a full-size image until the block ends."""
        suspended_routes = []
        self.page.route("**/original?*", lambda route: suspended_routes.append(route), times=1)
        yield
        while not suspended_routes:
            self.page.wait_for_timeout(20)
        suspended_routes[0].continue_()


class InProcessServer(ReviewClient):
    """A review server in a thread of the test process, which starts faster than the command."""

    def __init__(self, output_path, dask_client, browser_context):
        super().__init__(output_path, dask_client)
        self.browser_context = browser_context
        self.http_server = make_server("127.0.0.1", 0, self.app, threaded=True)
        threading.Thread(target=self.http_server.serve_forever, kwargs={"poll_interval": 0.01}).start()

    def open_tab(self):
        url = f"http://127.0.0.1:{self.http_server.port}/?token={self.authenticator.token}"
        return ReviewTab(self.browser_context.new_page(), url)
