// Markup from the server's escaping templates, whose buttons report their value.
export default function ({ parentElement, data, setTriggerValue }) {
  const root = rootIn(parentElement, "dawa");
  root.onclick = (event) => {
    const button = event.target.closest("button");
    if (button) setTriggerValue("picked", button.value);
  };
  if (root.drawn !== data) root.innerHTML = root.drawn = data;
}
