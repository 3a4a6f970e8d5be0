// Draws a Player's logit bars and its plots over the iterations.

function drawBars(box, frame, frames) {
  // Only differences between logits matter, so bars grow from the run's lowest, not from zero.
  let [low, high] = [Infinity, -Infinity];
  for (const row of frames.flatMap((each) => each.bars)) {
    for (const [, value] of row.bars) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  const bar = ([output, value, className]) => {
    const made = element("i", { className, title: `output ${output}: ${value?.toFixed(2)}` });
    made.style.width = `${2 + (98 * (value - low)) / (high - low || 1)}%`;
    if (output === frame.output) made.dataset.top = `◂ ${value?.toFixed(2).replace("-", "−")}`;
    return made;
  };
  box.replaceChildren(
    ...frame.bars.flatMap(({ name, named, bars }) => [
      element("span", { className: named ? "named" : "", title: name }, name),
      element("div", {}, ...bars.map(bar)),
    ]),
  );
}

async function drawPlots(player) {
  const Plotly = await loadPlotly();
  const { plot } = player.parts;
  const state = [player.shown, player.frames.length, player.zoom, plot.clientWidth].join();
  if (state === player.plotted || !player.frames.length) return;
  player.plotted = state;

  const { figure, clean } = player.setup;
  const frames = player.frames.slice(0, player.shown + 1);
  const iterations = frames.map((frame) => frame.iteration);
  const [from, to] = player.range;
  const traces = figure.data.map((trace) => {
    const values = frames.map((frame) => frame[trace.meta]);
    if (trace.type === "heatmap") return { ...trace, x0: 0, dx: 1, z: [values] };
    if (trace.name !== trace.meta) return { ...trace, x: [player.cleanX, 0], y: [clean[trace.meta], values[0]] };
    const sparse = Math.min(frames.length, to - from) <= 20;
    return { ...trace, x: iterations, y: values, mode: sparse ? "lines+markers" : "lines" };
  });

  // Scaled to the frames fetched ahead too, so that the axis does not jump while playing.
  const logits = [clean, ...player.frames].flatMap((f) => [f.z_true, f.z_dummy ?? f.z_true, f.runner_up]);
  const [low, high] = [Math.min(...logits), Math.max(...logits)];
  const margin = 0.08 * (high - low) || 1;
  const room = Math.min(12, plot.clientWidth / 55);
  const gap = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000].find((size) => (to - from) / size <= room) ?? 2000;
  const ticks = Array.from({ length: Math.floor(player.last / gap) + 1 }, (_, n) => n * gap);
  const layout = structuredClone(figure.layout);
  const ticktext = ["clean", ...ticks.map((tick) => player.frames[tick]?.iterate ?? tick)];
  Object.assign(layout.xaxis, { range: [from, to], tickvals: [player.cleanX, ...ticks], ticktext });
  layout.yaxis.range = [low - margin, high + 2.5 * margin]; // Room for the success tag.
  await Plotly.react(plot, traces, layout, { staticPlot: true });
}
