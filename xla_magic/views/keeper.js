// Holds a reader's place and selection while the parts of a dashboard are replaced.
// A part has data-keep, and a log's lines have data-l.
window.xlaMagicKeeper ??= (() => {
  const places = new Map(), shown = new Map(), reading = new Set();
  let selected = null;
  const scrollerOf = part => part.closest(".xm-scroll") ?? part;
  const lineIn = (part, number) => part.querySelector(`[data-l="${number}"]`);
  const offset = (line, box) => line.getBoundingClientRect().top - box.getBoundingClientRect().top;

  function notePlace(part) {
    const box = scrollerOf(part), lines = [...part.querySelectorAll("[data-l]")];
    const isAtEnd = part.getBoundingClientRect().bottom < box.getBoundingClientRect().bottom + 12;
    const top = isAtEnd ? null : lines.find(line => offset(line, box) >= 0);
    places.set(part.dataset.keep, {left: box.scrollLeft, line: top?.dataset.l, at: top && offset(top, box)});
  }

  function pointOf(node, within) {
    const line = (node.nodeType === 1 ? node : node.parentElement)?.closest("[data-l]");
    if (!line) return null;
    const before = document.createRange();
    before.setStart(line, 0);
    before.setEnd(node, within);
    return {keep: line.closest("[data-keep]")?.dataset.keep, line: line.dataset.l, at: `${before}`.length};
  }

  function nodeAt(part, point) {
    const line = lineIn(part, point.line);
    const texts = line && document.createTreeWalker(line, NodeFilter.SHOW_TEXT);
    for (let rest = point.at, node; (node = texts?.nextNode()); rest -= node.length)
      if (rest <= node.length) return [node, rest];
    return line && [line, 0];
  }

  function restore(part) {
    // At the run's end, someone who is reading a log keeps that log.
    const last = shown.get(part.dataset.final);
    const key = last?.dataset.keep;
    if (last && (places.get(key)?.line || selected?.[0].keep === key || reading.has(part.dataset.final))) {
      shown.delete(part.dataset.final);
      part.innerHTML = last.innerHTML;
      part.dataset.keep = key;
    }
    if (!part.offsetParent) return;
    if (part.dataset.run) shown.set(part.dataset.run, part);
    const box = scrollerOf(part), place = places.get(part.dataset.keep);
    if (place) box.scrollLeft = place.left;
    const line = place?.line && (lineIn(part, place.line) ?? part.querySelector("[data-l]"));
    if (line) box.scrollTop += offset(line, box) - place.at;
    else if (part.dataset.run) box.scrollTop = box.scrollHeight;
    const ends = selected?.[0].keep === part.dataset.keep && selected.map(point => nodeAt(part, point));
    if (ends && ends.every(Boolean)) getSelection().setBaseAndExtent(...ends.flat());
  }

  document.addEventListener("scroll", ({target}) => {
    if (!target.matches?.(".xm-scroll, [data-keep]")) return;
    for (const part of [target, ...target.querySelectorAll("[data-keep]")])
      if (part.dataset.keep && part.offsetParent) notePlace(part);
  }, true);
  document.addEventListener("mousedown", () => { selected = null; }, true);
  document.addEventListener("selectionchange", () => {
    const now = getSelection();
    if (now.isCollapsed) return;
    const ends = [pointOf(now.anchorNode, now.anchorOffset), pointOf(now.focusNode, now.focusOffset)];
    selected = ends.every(Boolean) ? ends : null;
  });
  document.addEventListener("change", ({target}) => {
    if (!target.closest?.(".xm-tabs")) return;
    reading.add(target.name);
    document.querySelectorAll(`[data-run="${target.name}"]`).forEach(restore);
  }, true);
  new MutationObserver(changes => {
    for (const node of changes.flatMap(change => [...change.addedNodes]))
      if (node.nodeType === 1)
        [node, ...node.querySelectorAll("[data-keep]")].filter(part => part.dataset?.keep).forEach(restore);
  }).observe(document.body, {childList: true, subtree: true});
  return true;
})();
