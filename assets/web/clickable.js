// Markup from the server's escaping templates, whose buttons report their value. It needs figure.js.
export default function ({ parentElement, data, setTriggerValue }) {
  const root = rootIn(parentElement, "dawa");
  root.onclick = (event) => {
    const button = event.target.closest("button[value]");
    if (button) setTriggerValue("picked", button.value);
    root.clicked = Boolean(button);
    // A thumbnail opens a view of its own in this one's place.
    if (button?.matches(".thumbnail")) root.closest("[data-testid=stMain]").scrollTo({ top: 0 });
  };
  if (root.drawn === data.html) return;
  root.innerHTML = root.drawn = data.html;
  for (const [name, figure] of Object.entries(data.figures)) {
    root.querySelector(`[data-save=${name}]`).append(saveButtons(name, () => figure));
  }
  // What a click opens may lie below the fold.
  const reveal = () => document.querySelector(".st-key-opened-cell")?.scrollIntoView({ behavior: "smooth", block: "nearest" });
  if (root.clicked) setTimeout(reveal, 500);
  root.clicked = false;
}
