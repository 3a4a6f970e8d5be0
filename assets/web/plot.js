// A figure that updates in place, so that it neither flickers nor loses its zoom.
export default function ({ parentElement, data }) {
  const plot = rootIn(parentElement, "dawa plot");
  const drawn = JSON.stringify(data);
  if (plot.drawn === drawn) return;
  if (!plot.drawn) followWidth(plot, plot);
  plot.drawn = drawn;
  plot.style.height = `${data.layout.height}px`;
  loadPlotly().then((Plotly) =>
    Plotly.react(plot, data.data, data.layout, { displayModeBar: false, showTips: false }),
  );
}
