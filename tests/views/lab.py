"""Real JupyterLab and Notebook 7 under headless Chromium."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import urllib.request

import nbformat

from tests.kernel import OFFLINE, eventually
from xla_magic import system

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# These would search for language servers and clusters, and ask yarn whether to build again.
SERVER_CONFIG = {"ServerApp": {"jpserver_extensions": {"jupyter_lsp": False, "ipyparallel": False}}}
PAGE_CONFIG = {"buildCheck": False, "disabledExtensions": {"ipyparallel-labextension": True}}


class Lab:
    """All of its notebooks share one kernel, and its pages share the browser's cache."""

    def __init__(self, browser, url, token, folder):
        self._browser = browser
        self._url = url
        self._token = token
        self.folder = folder
        self._kernel = {"name": "python3"}
        self._contexts = {}

    def blank_page(self):
        return self._browser.new_page(viewport={"width": 1100, "height": 900})

    @contextlib.contextmanager
    def open(self, name, cells, front_end="lab", width=1280, height=1100, scale=1):
        """A page on a new notebook with these cells, ready to run them."""
        notebook = nbformat.v4.new_notebook(
            cells=[
                nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells
            ]
        )
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.folder / f"{name}.ipynb")
        page = self._context(width, height, scale).new_page()
        session = page.request.post(
            f"{self._url}/api/sessions?token={self._token}",
            data={
                "path": f"{name}.ipynb",
                "name": name,
                "type": "notebook",
                "kernel": self._kernel,
            },
            timeout=90_000,
        )
        self._kernel = {"id": session.json()["kernel"]["id"]}
        page.set_default_timeout(90_000)
        place = f"lab/workspaces/{name}/tree" if front_end == "lab" else "notebooks"
        page.goto(f"{self._url}/{place}/{name}.ipynb?token={self._token}")
        wait_until_idle(page)
        if front_end == "lab":
            page.evaluate("jupyterapp.shell.collapseLeft()")
        try:
            yield page
        except BaseException:
            self._kernel = {"name": "python3"}  # This one may still be running a cell.
            raise
        finally:
            page.close()

    def _context(self, width, height, scale):
        if (width, height, scale) not in self._contexts:
            self._contexts[width, height, scale] = self._browser.new_context(
                viewport={"width": width, "height": height}, device_scale_factor=scale
            )
        return self._contexts[width, height, scale]


def command(page, name, **arguments):
    page.evaluate(
        "([name, arguments]) => { jupyterapp.commands.execute(name, arguments) }", [name, arguments]
    )


def run_cell(page, number):
    page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {number}")
    command(page, "notebook:run-cell")


def wait_until_idle(page):
    kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
    page.wait_for_function(f"{kernel}?.status == 'idle'")


def wait_for_cell(page, number):
    cell = f"jupyterapp.shell.currentWidget.content.model.cells.get({number})"
    page.wait_for_function(f"{cell}.executionCount !== null && {cell}.executionState == 'idle'")


def set_theme(page, theme):
    if page.get_attribute("body", "data-jp-theme-name") != f"JupyterLab {theme}":
        command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        page.wait_for_selector(f'body[data-jp-theme-name="JupyterLab {theme}"]', state="attached")
        page.locator("#jupyterlab-splash").wait_for(state="detached")


@contextlib.contextmanager
def serve(folder, python=sys.executable):
    from playwright.sync_api import sync_playwright

    spec = folder / ".data/kernels/python3"
    spec.mkdir(parents=True)
    argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(
        json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"})
    )
    news = folder / ".config/lab/user-settings/@jupyterlab/apputils-extension"
    news.mkdir(parents=True)
    (news / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    (folder / ".config/labconfig").mkdir()
    (folder / ".config/labconfig/page_config.json").write_text(json.dumps(PAGE_CONFIG))
    (folder / ".config/jupyter_server_config.json").write_text(json.dumps(SERVER_CONFIG))
    (port,) = system.free_ports(1)
    token = os.urandom(8).hex()
    url = f"http://127.0.0.1:{port}"
    folders = {
        "JUPYTER_CONFIG_DIR": f"{folder}/.config",
        "JUPYTER_PATH": f"{folder}/.data",
        "JUPYTER_DATA_DIR": f"{folder}/.data",
    }
    flags = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--log-level=ERROR",
    ]
    flags += [f"--{app}.expose_app_in_browser=True" for app in ("LabApp", "JupyterNotebookApp")]
    flags += ["--LabApp.extension_manager=readonly"]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags],
        cwd=folder,
        env=os.environ | OFFLINE | folders | {"JUPYTER_TOKEN": token},
    )

    def is_up():
        with contextlib.suppress(OSError):
            return (
                urllib.request.build_opener(urllib.request.ProxyHandler({}))
                .open(f"{url}/api")
                .status
            )

    try:
        assert eventually(is_up, 120)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
            yield Lab(browser, url, token, folder)
    finally:
        server.terminate()
        server.wait()
