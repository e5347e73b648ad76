// Marks a live card as fresh for as long as new frames of it arrive. Without that mark it reads as
// a snapshot, which is true wherever and whenever it is read.
//
// After a reload, the front end no longer knows which output a frame is for, and it cannot restore
// a widget while a cell runs. But a kernel sends its frames to every client. So in JupyterLab and
// Notebook 7, a card that has gone stale listens to its kernel, and takes its frames from there.
(() => {
  const FRESH_MS = 8000;
  const feeds = new Map();

  function noteFrame(card) {
    const {feed: key, time} = card.dataset;
    const feed = feeds.get(key) ?? {};
    if (feed.card === card) return;
    // A frame that follows another is new, whatever the difference between the two clocks.
    const age = feed.card?.dataset.time < time ? 0 : Math.max(Date.now() - time * 1000, 0);
    const freshFor = FRESH_MS - age;
    feeds.set(key, Object.assign(feed, {card}));
    card.classList.toggle("xm-fresh", freshFor > 0);
    clearTimeout(feed.timer);
    feed.timer = setTimeout(() => {
      card.classList.remove("xm-fresh");
      if (card.isConnected && !card.closest(".xm-fed")) listen(card);
    }, freshFor);
  }

  function listen(card) {
    const {feed: key, kernel} = card.dataset;
    const config = JSON.parse(document.getElementById("jupyter-config-data")?.textContent ?? "null");
    if (!config || !kernel) return;
    const server = config.wsUrl || new URL(config.baseUrl, location).href.replace(/^http/, "ws");
    const path = `api/kernels/${encodeURIComponent(kernel)}/channels?session_id=${key}-${Date.now()}`;
    const socket = new WebSocket(server.replace(/\/?$/, "/") + path);
    const home = Object.assign(document.createElement("div"), {className: "xm-fed"});
    const box = Object.assign(document.createElement("div"), {className: "xm xm-scroll xm-box"});
    let shown = card;
    const giveUp = setTimeout(() => socket.close(), 3 * FRESH_MS);
    socket.onmessage = ({data}) => {
      if (typeof data !== "string" || !data.includes(key)) return;
      if (!shown.isConnected) return socket.close(); // The front end draws it again, or it was cleared.
      const {content} = JSON.parse(data), frame = document.createElement("template");
      frame.innerHTML = content.data?.["text/html"] ?? content.data?.state?.value ?? "";
      const logs = frame.content.querySelector(`[data-logs="${key}"]`);
      if (content.transient?.display_id === key) {
        clearTimeout(giveUp);
        if (home.isConnected) shown.remove();
        else shown.replaceWith(home);
        shown = frame.content.firstElementChild;
        home.prepend(shown);
        if (shown.dataset.feed) return;
        box.remove(); // The last frame has the logs in it.
        socket.close();
      } else if (logs && home.isConnected) {
        box.replaceChildren(logs);
        if (!box.isConnected) home.append(box);
      }
    };
  }

  watchers.push(root => root.querySelectorAll("[data-feed]").forEach(noteFrame));
})();
