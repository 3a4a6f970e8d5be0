const ACTS = ["pointerdown", "keydown", "click", "change", "drop"];

// One history entry for each thing that the user does. Streamlit writes two for a change of page,
// the path and then the query, and Back would stop on the half-written one.
function oneEntryForEachAct() {
  let acted = false;
  for (const type of ACTS) addEventListener(type, () => (acted = true), true);
  history.pushState = (...entry) => {
    History.prototype[acted ? "pushState" : "replaceState"].apply(history, entry);
    acted = false;
  };
}

// Back returns to where the user left a view. The browser cannot do that itself: Streamlit scrolls
// a box and not the window, and draws the view only later, a piece at a time.
function keepScrollPlaces() {
  const places = new Map();
  const view = () => location.pathname + location.search;
  const box = () => document.querySelector("[data-testid=stMain]");
  const returning = new ResizeObserver(() => box().scrollTo({ top: places.get(view()) }));
  for (const type of ACTS) addEventListener(type, () => places.set(view(), box().scrollTop), true);
  for (const type of [...ACTS, "wheel"]) addEventListener(type, () => returning.disconnect(), { capture: true, passive: true });
  addEventListener("popstate", () => {
    returning.disconnect();
    if (places.has(view())) returning.observe(box().querySelector("[data-testid=stMainBlockContainer]"));
  });
}

export default function () {
  if (history.pushState !== History.prototype.pushState) return;
  oneEntryForEachAct();
  keepScrollPlaces();
}
