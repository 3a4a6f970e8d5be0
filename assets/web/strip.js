// Thumbnails to click.
export default function ({ parentElement, data, setTriggerValue }) {
  const strip = rootIn(parentElement, `dawa strip ${data.wrap ? "wrap" : ""}`);
  strip.onclick = (event) => {
    const button = event.target.closest("button");
    if (button) setTriggerValue("picked", button.value);
  };
  const drawn = JSON.stringify(data);
  if (strip.drawn === drawn) return;
  strip.drawn = drawn;
  const focused = strip.querySelector(":focus")?.value;
  strip.replaceChildren(
    ...data.choices.map(({ value, image, caption, title, selected, marks }) =>
      element(
        "button",
        { value, title, ariaPressed: String(selected) },
        element("img", { src: image, alt: "" }),
        element("span", { className: "marks" }, ...marks.map((tone) => element("i", { className: tone }))),
        element("span", { className: "caption" }, caption),
      ),
    ),
  );
  [...strip.children].find((button) => button.value === focused)?.focus();
}
