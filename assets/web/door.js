// After a restart with a new key, Streamlit reports the refusal as a CORS error. A reload shows the
// form that asks for the key instead.
export default function () {
  window.dawaDoorWatch ??= setInterval(async () => {
    if (document.querySelector("[data-test-connection-state=CONNECTED]")) return;
    const answer = await fetch("_stcore/health", { cache: "no-store" }).catch(() => null);
    if (answer?.status === 403) location.reload();
  }, 500);
}
