// Put before each component's own script.

function runScript(src) {
  return new Promise((resolve, onerror) => {
    const script = element("script", { src, onload: () => resolve(script), onerror });
    document.head.append(script);
  });
}

// A page with no server has its own copy, and says where with window.findPlotly. The server's
// address is relative, since a proxy may put every page under a prefix.
function loadPlotly() {
  const address = async () => window.findPlotly?.() ?? "dawa/plotly.min.js";
  return (window.dawaPlotly ??= address().then(runScript).then(() => window.Plotly, sayPlotsFailed));
}

function sayPlotsFailed(error) {
  const style = "position: fixed; inset: auto 0 0; z-index: 1000000; margin: 0; padding: 1rem; background: #a3163c; color: white; text-align: center";
  document.body.append(element("p", { role: "alert", style }, "The plots cannot be drawn, because plotly.min.js did not load. Reload the page."));
  throw error;
}

// Text goes in as nodes, never as markup: class and file names come from users.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function partsOf(root) {
  return Object.fromEntries([...root.querySelectorAll("[data-part]")].map((p) => [p.dataset.part, p]));
}

function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let n = 0; n < text.length; n++) bytes[n] = text.charCodeAt(n);
  return bytes;
}

// Streamlit calls a component again for each new piece of data. Its root is made once.
function rootIn(parent, className) {
  return parent.querySelector(":scope > .dawa") ?? parent.appendChild(element("div", { className }));
}

function followWidth(box, plot) {
  new ResizeObserver(() => {
    if (plot.isConnected && plot.data && box.clientWidth) window.Plotly.Plots.resize(plot);
  }).observe(box);
}

