"""A real TensorBoard on a folder, seen through headless Chromium. Nothing but that server can be reached."""

import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

from selenium import webdriver

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")

# TensorBoard's cards lie in nested shadow roots, which selectors do not cross.
_FIND = """
function find(root, selector) {
    const found = [...root.querySelectorAll(selector)];
    for (const element of [root, ...root.querySelectorAll("*")])
        if (element.shadowRoot) found.push(...find(element.shadowRoot, selector));
    return found;
}
"""


@contextmanager
def tensorboard(folder):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(
        [*command, "--reload_task", "blocking", "--reload_interval", "0", "--load_fast", "false"],
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+/", line)))
        finally:
            server.terminate()


class Browser(webdriver.Chrome):
    def __init__(self, width=1400, height=1800):
        options = webdriver.ChromeOptions()
        options.binary_location = CHROMIUM
        for flag in ("headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", "no-proxy-server"):
            options.add_argument(f"--{flag}")
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        options.add_argument(f"--window-size={width},{height}")
        super().__init__(options, webdriver.ChromeService(DRIVER))

    def wait_for(self, expression, is_complete=bool):
        """The value of a JavaScript expression, which may use `find`, once it is complete."""

        deadline = time.monotonic() + 40
        while not is_complete(value := self.execute_script(f"{_FIND} return {expression};")):
            assert time.monotonic() < deadline, f"The page stayed at {value}"
            time.sleep(0.5)
        return value
