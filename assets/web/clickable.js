// Markup from the server's escaping templates, whose buttons report their value.
export default function ({ parentElement, data, setTriggerValue }) {
  const root = rootIn(parentElement, "dawa");
  root.onclick = (event) => {
    const button = event.target.closest("button");
    if (button) setTriggerValue("picked", button.value);
    root.clicked = Boolean(button);
  };
  if (root.drawn === data) return;
  root.innerHTML = root.drawn = data;
  // What a click opens may lie below the fold.
  const reveal = () => document.querySelector(".st-key-opened-cell")?.scrollIntoView({ behavior: "smooth", block: "nearest" });
  if (root.clicked) setTimeout(reveal, 500);
  root.clicked = false;
}
