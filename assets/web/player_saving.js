// What the player's Save buttons give: its plots and its bars, for print and as rows. It needs shared.js.

// On the page, the readouts name the curves. On paper, a legend and the axes must.
function plotsForPrint(player) {
  const { data, layout } = JSON.parse(JSON.stringify({ data: player.parts.plot.data, layout: player.parts.plot.layout }));
  const { names, axes, frame, success } = player.setup.print;
  for (const [axis, text] of Object.entries(axes)) layout[axis].title = { text };
  // A column has room for fewer ticks, and none for 0 beside "clean".
  const fits = (_, n, ticks) => n === 0 || (n > 1 && (ticks.length < 8 || n % 2));
  for (const name of ["tickvals", "ticktext"]) layout.xaxis[name] = layout.xaxis[name].filter(fits);
  // On the page, this mark lies over the plot and is no part of it.
  if (!player.parts.success.hidden) {
    const x = player.success.iteration;
    const xanchor = player.parts.success.matches(".flipped") ? "right" : "left";
    layout.shapes.push({ ...success.line, x0: x, x1: x });
    layout.annotations = [{ ...success.tag, x, xanchor }];
  }
  const named = data.map((trace) => ({ ...trace, name: names[trace.name], showlegend: trace.name in names }));
  return { data: named, layout: { ...layout, ...frame } };
}

// A trace for each class's first output, one for its second, and so on. These grow from zero.
function barsForPrint(player) {
  const rows = player.frame.bars;
  const drawn = [...player.parts.bars.querySelectorAll(":scope > div")];
  const trace = (_, n) => ({
    type: "bar",
    orientation: "h",
    x: rows.map(({ bars }) => bars[n]?.[1]),
    marker: {
      color: drawn.map((row) => getComputedStyle(row.children[n] ?? row).getPropertyValue("--tone")),
      opacity: drawn.map((row) => (row.children[n]?.matches(".twin") ? 0.5 : 1)),
    },
  });
  const data = Array.from({ length: Math.max(...rows.map(({ bars }) => bars.length)) }, trace);
  const ticktext = rows.map(({ name }) => element("span", {}, name).innerHTML); // Plotly reads HTML.
  const yaxis = { tickvals: [...rows.keys()], ticktext, autorange: "reversed" };
  const { template } = player.setup.figure.layout;
  return { data, layout: { template, height: 340, showlegend: false, xaxis: { title: { text: "logit" } }, yaxis } };
}

function barRows(player) {
  return [["class", "output", "logit"], ...player.frame.bars.flatMap(({ name, bars }) => bars.map(([output, value]) => [name, output, value]))];
}

function plotRows(player) {
  const fields = ["z_true", "z_dummy", "runner_up", "rival", "alpha", "distance", "at_bound"];
  const titles = fields.map((field) => (field === "distance" && player.setup.unit ? "distance, in 1/255" : field));
  const row = (frame) => [frame.iterate ?? frame.iteration, ...fields.map((field) => frame[field]), frame.tone.replace("tone-", "")];
  return [["iteration", ...titles, "state"], ...[player.setup.clean, ...player.frames.slice(0, player.shown + 1)].map(row)];
}
