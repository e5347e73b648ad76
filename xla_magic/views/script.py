"""The script that goes ahead of a card, as an output of its own.

It adds the style sheet, the tabs of the logs (keeper.js) and the test of whether a live card is
still being redrawn (feed.js). A notebook saves it, and runs it again when it is opened as trusted.
"""

import functools
import json
import re
from importlib import resources

# Each part puts a function into `watchers`, which is given every node that gets new content.
_FRAME = """window.xlaMagicCards ??= (() => {
const watchers = [];
document.head.append(Object.assign(document.createElement("style"), {textContent: %s}));
%s
function takeIn(root) {
  if (root.querySelector(".xm-card, [data-logs]")) watchers.forEach(watch => watch(root));
}
new MutationObserver(changes => {
  const additions = changes.filter(change => change.addedNodes.length);
  new Set(additions.map(change => change.target)).forEach(takeIn);
}).observe(document.body, {childList: true, subtree: true});
takeIn(document);
return true;
})();"""


@functools.cache
def bundle() -> dict[str, str]:
    css = re.sub(r"/\*.*?\*/|\n\s*", "", _read("dashboard.css"), flags=re.DOTALL)
    parts = re.sub(r"^\s*(//.*\n)?", "", _read("feed.js") + _read("keeper.js"), flags=re.MULTILINE)
    return {"application/javascript": _FRAME % (json.dumps(css), parts), "text/plain": ""}


def with_card(card: dict[str, str]) -> list[dict[str, str]]:
    """Give the outputs for a card that will not change. Only one with tabs needs the script."""
    return [bundle(), card] if "data-tabs=" in card["text/html"] else [card]


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
