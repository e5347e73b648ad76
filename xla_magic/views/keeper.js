// Works the tabs of the logs, and holds a reader's tab, place and selection while a card is redrawn.
//
// A card's strip of tabs and its logs may be in different outputs, which are replaced at different
// times. They share a key, as data-tabs and data-logs. Whatever scrolls has a name in data-keep,
// and each line of a log has one in data-l.
(() => {
  const LINES_BELOW_READER = 600;
  const ARROWS = {ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1};
  const chosenTabs = new Map(), places = new Map(), offsets = new Map(), widths = new Map();
  let selection = null, focusedKey = null;

  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const linesOf = log => all(log, "[data-l]");
  const lineIn = (log, name) => log.querySelector(`[data-l="${name}"]`);
  const keyOf = log => log.closest("[data-logs]").dataset.logs;
  const boxOf = log => log.closest(".xm-scroll, .widget-html"); // A widget gets its classes late.
  const heightIn = (box, line) => line.getBoundingClientRect().top - box.getBoundingClientRect().top;
  const stay = log => chosenTabs.set(keyOf(log), log.dataset.tab);

  function show(key) {
    const strip = document.querySelector(`[data-tabs="${key}"]`);
    if (!strip) return;
    const tabs = all(strip, "[role=tab]"), logs = all(document, `[data-logs="${key}"] pre`);
    const named = name => tabs.find(tab => tab.dataset.tab === name);
    const chosen = named(chosenTabs.get(key)) ?? named(strip.dataset.first);
    strip.classList.toggle("xm-open", logs.length > 0);
    for (const tab of tabs) {
      tab.setAttribute("aria-selected", tab === chosen);
      tab.tabIndex = tab === chosen ? 0 : -1;
    }
    const isChosen = log => log.dataset.tab === chosen.dataset.tab;
    for (const log of logs) {
      log.style.display = isChosen(log) ? "block" : "none";
      if (!isChosen(log) && boxOf(log).shownLog === log) boxOf(log).shownLog = null;
    }
    for (const log of logs.filter(isChosen)) {
      strip.firstChild.textContent = log.dataset.heading;
      restorePlace(log);
      restoreSelection(log);
    }
    if (focusedKey === key && document.hasFocus()) chosen.focus({preventScroll: true});
  }

  function notePlace(log) {
    const box = boxOf(log), lines = linesOf(log);
    const isAtEnd = log.getBoundingClientRect().bottom < box.getBoundingClientRect().bottom + 12;
    const top = isAtEnd ? null : lines.find(line => heightIn(box, line) >= 0) ?? lines.at(-1);
    places.delete(log.dataset.keep);
    if (!top) return;
    places.set(log.dataset.keep, {log, line: top.dataset.l, height: heightIn(box, top)});
    stay(log);
  }

  function restorePlace(log) {
    const box = boxOf(log), place = places.get(log.dataset.keep);
    if (box.shownLog === log) return;
    box.shownLog = log;
    if (place && place.log !== log) keepOldLines(log, place);
    const line = place && lineIn(log, place.line);
    if (line) box.scrollTop += heightIn(box, line) - place.height;
    else box.scrollTop = box.scrollHeight;
  }

  // The kernel sends only the end of a log. So the page keeps the lines around a reader itself.
  function keepOldLines(log, place) {
    const old = linesOf(place.log), [note, ...fresh] = linesOf(log);
    place.log = log;
    if (!note?.matches(".xm-left-out")) return;
    const end = old.findIndex(line => line.dataset.l === place.line) + LINES_BELOW_READER;
    const lines = new Map(old.slice(0, end).map(line => [line.dataset.l, line]));
    const hasGap = !lines.has(fresh[0]?.dataset.l);
    for (const line of hasGap ? [note, ...fresh] : fresh) lines.set(line.dataset.l, line);
    log.replaceChildren(...[...lines.values()].flatMap(line => [line, "\n"]));
  }

  function pointAt(node, offset) {
    const line = (node.nodeType === Node.ELEMENT_NODE ? node : node.parentElement)?.closest("[data-logs] [data-l]");
    if (!line) return null;
    const before = document.createRange();
    before.setStart(line, 0);
    before.setEnd(node, offset);
    return {log: line.closest("pre"), line: line.dataset.l, column: `${before}`.length};
  }

  function nodeAt(log, point) {
    const line = lineIn(log, point.line);
    const texts = line && document.createTreeWalker(line, NodeFilter.SHOW_TEXT);
    for (let rest = point.column, node; (node = texts?.nextNode()); rest -= node.length)
      if (rest <= node.length) return [node, rest];
    return line && [line, 0];
  }

  function restoreSelection(log) {
    const old = selection?.[0].log;
    if (old === log || old?.dataset.keep !== log.dataset.keep) return;
    const ends = selection.map(point => nodeAt(log, point));
    if (ends.every(Boolean)) getSelection().setBaseAndExtent(...ends.flat());
  }

  function choose(tab) {
    focusedKey = tab.closest("[data-tabs]").dataset.tabs;
    chosenTabs.set(focusedKey, tab.dataset.tab);
    show(focusedKey);
  }

  // The columns of a live table only ever widen, so that they do not jump about with their texts.
  function holdWidths(table) {
    const cells = all(table, ".xm-title:not(:last-child)");
    const names = cells.map(cell => `${table.dataset.keep} ${cell.textContent}`);
    names.forEach((name, index) => (cells[index].style.minWidth = `${widths.get(name) ?? 0}px`));
    names.forEach((name, index) => widths.set(name, cells[index].offsetWidth));
  }

  function takeIn(root) {
    all(root, "[data-feed] .xm-wide").forEach(holdWidths);
    const parts = all(root, "[data-tabs], [data-logs]");
    new Set(parts.map(part => part.dataset.tabs ?? part.dataset.logs)).forEach(show);
    for (const part of all(root, "div[data-keep]")) part.scrollTo(...offsets.get(part.dataset.keep) ?? [0, 0]);
  }

  // These come before the notebook's own listeners, which take the arrow keys to move between cells.
  const listen = (kind, listener) => window.addEventListener(kind, listener, true);
  listen("scroll", ({target}) => {
    if (target.shownLog?.offsetParent) notePlace(target.shownLog);
    else if (target.dataset?.keep) offsets.set(target.dataset.keep, [target.scrollLeft, target.scrollTop]);
  });
  // A click would be lost if the card were redrawn between its press and its release.
  listen("pointerdown", ({target}) => {
    selection = focusedKey = null;
    if (target.matches("[data-tabs] [role=tab]")) choose(target);
  });
  listen("focusin", ({target}) => {
    if (target.matches?.("[data-tabs] [role=tab]")) focusedKey = target.closest("[data-tabs]").dataset.tabs;
    else if (target.matches?.("input, textarea, [contenteditable]")) focusedKey = null;
  });
  listen("keydown", event => {
    const tabs = all(document, `[data-tabs="${focusedKey}"] [role=tab]`), step = ARROWS[event.key];
    focusedKey = null;
    if (!tabs.length || !step) return;
    event.preventDefault();
    event.stopPropagation();
    choose(tabs.at((tabs.findIndex(tab => tab.tabIndex === 0) + step) % tabs.length));
  });
  listen("selectionchange", () => {
    const now = getSelection();
    if (now.isCollapsed) return;
    const ends = [pointAt(now.anchorNode, now.anchorOffset), pointAt(now.focusNode, now.focusOffset)];
    selection = ends.every(Boolean) ? ends : null;
    if (selection) stay(selection[0].log);
  });
  watchers.push(takeIn);
})();
