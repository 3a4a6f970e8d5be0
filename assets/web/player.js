// The Attack page's player. The server computes iterations; this keeps them and draws them, so
// moving through those that it has needs no request.

const FRAME_MS = 70;
const PLAY_AHEAD = 20;
const EVERYTHING = 1e6;

class Player {
  constructor(root) {
    this.root = root;
    this.parts = Object.fromEntries([...root.querySelectorAll("[data-part]")].map((p) => [p.dataset.part, p]));
    this.buttons = Object.fromEntries([...root.querySelectorAll("[data-action]")].map((b) => [b.dataset.action, b]));
    for (const [action, button] of Object.entries(this.buttons)) button.onclick = () => this.setup && this[action]();
    const { slider, chart, plot } = this.parts;
    slider.oninput = () => this.scrubTo(Number(slider.value));
    chart.onpointerdown = (event) => {
      chart.setPointerCapture(event.pointerId);
      this.scrubTo(this.iterationAt(event));
    };
    chart.onpointermove = (event) => chart.hasPointerCapture(event.pointerId) && this.scrubTo(this.iterationAt(event));
    followWidth(chart, plot);
  }

  // Talking to the server

  receive(data, send) {
    this.send = send;
    if (data.run !== this.run) {
      // Without the set-up, this is the middle of a run that the page has lost.
      if (!data.setup) return this.ask({ run: data.run, have: 0, want: data.start });
      this.begin(data);
    }
    if (data.answers === this.asked) this.asked = null;
    if (data.start <= this.frames.length) {
      data.frames.forEach((frame, offset) => (this.frames[data.start + offset] = frame));
      this.done ||= data.done;
    }
    this.error = data.error;
    if (this.error) this.pause();
    this.catchUp();
  }

  begin({ run, setup }) {
    this.pause();
    Object.assign(this, { run, setup, frames: [], done: false, shown: 0, cursor: 0, zoom: null, asked: null });
    this.goal = setup.atEnd ? EVERYTHING : 0;
    this.introduce();
  }

  ask(request) {
    this.asked = Math.random().toString(36);
    this.send("request", { run: this.run, ...request, id: this.asked });
  }

  fetchUpTo(iteration) {
    const have = this.frames.length;
    // The last frame again, since the end of the run may have changed its verdict.
    if (!this.asked && !this.done && !this.error && iteration >= have) {
      this.ask({ have: Math.max(1, have - 1), want: iteration + 1 });
    }
  }

  // Move towards the iteration that the user wants, as far as there are frames for it.
  catchUp() {
    if (this.goal !== null && this.frames.length) {
      this.cursor = Math.min(this.goal, this.frames.length - 1);
      this.shown = Math.max(this.shown, this.cursor);
      if (this.done && this.goal === EVERYTHING && this.success) this.cursor = this.success.iteration;
      if (this.done || this.cursor === this.goal) this.goal = null;
      else this.fetchUpTo(this.goal);
    }
    this.draw();
  }

  get success() {
    return this.frames.slice(0, this.shown + 1).find((frame) => frame.success);
  }

  get atEnd() {
    return this.done && this.cursor === this.frames.length - 1;
  }

  // The buttons

  goTo(iteration) {
    this.pause();
    this.goal = iteration;
    this.catchUp();
  }

  step() {
    this.goTo(Math.min((this.goal ?? this.cursor) + 1, EVERYTHING));
  }

  back() {
    this.scrubTo(this.cursor - 1);
  }

  end() {
    this.goTo(EVERYTHING);
  }

  reset() {
    this.pause();
    this.goal = null;
    this.ask({ reset: true });
  }

  scrubTo(iteration) {
    if (this.setup) this.goTo(Math.max(-1, Math.min(iteration, this.shown)));
  }

  play() {
    if (this.timer) return this.goTo(this.cursor);
    if (this.atEnd) this.cursor = -1;
    this.goal = null;
    this.timer = setInterval(() => this.tick(), FRAME_MS);
    this.tick();
  }

  tick() {
    if (this.frames.length - this.cursor < PLAY_AHEAD / 2) this.fetchUpTo(this.cursor + PLAY_AHEAD);
    this.cursor = Math.min(this.cursor + 1, this.frames.length - 1);
    this.shown = Math.max(this.shown, this.cursor);
    if (this.atEnd || !this.root.isConnected) this.pause();
    this.draw();
  }

  pause() {
    clearInterval(this.timer);
    this.timer = null;
  }

  zoomIn() {
    const [from, to] = this.range;
    this.zoomTo(Math.max((to - from) / 2.5, 6));
  }

  zoomOut() {
    const [from, to] = this.range;
    this.zoomTo((to - from) * 2.5);
  }

  zoomTo(span) {
    const from = Math.max(-1.5, Math.min(this.cursor - span / 2, this.last + 0.5 - span));
    this.zoom = span < this.last ? [from, from + span] : null;
    this.draw();
  }

  // The iteration axis

  get last() {
    const perRun = this.setup.steps + 1;
    return Math.max(1, Math.ceil((this.shown + 1) / perRun) * perRun - 1);
  }

  // The clean image stands apart from iteration 0, however many iterations the axis holds.
  get cleanX() {
    return this.zoom ? -1 : -Math.max(1, this.last / 18);
  }

  get range() {
    return this.zoom ?? [1.5 * this.cleanX, this.last + 0.5];
  }

  iterationAt(event) {
    const { l, r } = this.setup.figure.layout.margin;
    const box = this.parts.chart.getBoundingClientRect();
    const [from, to] = this.range;
    const x = from + ((event.clientX - box.left - l) / (box.width - l - r)) * (to - from);
    return x < this.cleanX / 2 ? -1 : Math.max(0, Math.round(x));
  }

  place(marker, iteration) {
    const { l, r } = this.setup.figure.layout.margin;
    const [from, to] = this.range;
    const share = ((iteration < 0 ? this.cleanX : iteration) - from) / (to - from);
    marker.hidden = !(share >= 0 && share <= 1);
    marker.style.left = `calc(${l}px + ${share} * (100% - ${l + r}px))`;
    marker.classList.toggle("flipped", share > 0.85);
  }

  // Drawing

  introduce() {
    const { parts, setup } = this;
    const { layout } = setup.figure;
    const linf = setup.norm === "L∞";
    parts.original.src = setup.clean.image;
    parts.norm.textContent = linf ? "L∞, the largest pixel change" : `${setup.norm} distance`;
    parts.draws.textContent = setup.draws > 1 ? `mean of ${setup.draws} random draws` : "";
    parts.alphaNote.textContent = !setup.hasDummies
      ? "No α and no dummy logit: this model has no dummy classes, so DAWA is plain MIFPE."
      : setup.usesAlpha
        ? "DAWA's weight on the true class. The rest goes to its dummy."
        : "The weight that DAWA would put on the true class. This attack ignores the dummy.";
    const which = setup.names.length > 10 ? "Top logits" : "Logits";
    parts.barsTitle.textContent = setup.hasDummies ? `${which}, from the lowest: each class above its dummy` : `${which}, from the lowest`;
    for (const part of this.root.querySelectorAll("[data-needs]")) {
      part.hidden = !(part.dataset.needs === "linf" ? linf : setup.hasDummies);
    }
    for (const readout of this.root.querySelectorAll("[data-axis]")) {
      const above = layout[readout.dataset.axis].domain[1];
      readout.style.bottom = `calc(${layout.margin.b}px + ${above} * (100% - ${layout.margin.b}px))`;
    }
  }

  draw() {
    this.drawing ??= requestAnimationFrame(() => {
      this.drawing = null;
      if (!this.frames.length && !this.error) return;
      const frame = this.frames[this.cursor] ?? this.setup.clean;
      this.drawControls();
      this.drawFrame(frame);
      this.drawBars(frame);
      this.drawPlots();
    });
  }

  drawControls() {
    const { parts, buttons, cursor } = this;
    const verdict = this.error
      ? { tone: "tone-none", headline: "The attack cannot run.", detail: this.error }
      : this.frames[this.shown].verdict;
    parts.verdict.className = `banner ${verdict.tone}`;
    parts.verdict.firstElementChild.textContent = verdict.headline;
    parts.verdict.lastElementChild.textContent = verdict.detail;
    parts.slider.max = this.last;
    parts.slider.value = cursor;
    parts.position.textContent = cursor < 0 ? "Clean image" : `Iteration ${cursor} of ${this.setup.steps && this.last}`;
    buttons.play.textContent = this.timer ? "Pause" : "Play";
    buttons.back.disabled = cursor < 0;
    buttons.step.disabled = this.atEnd;
    buttons.end.disabled = this.done && this.shown === this.frames.length - 1;
    buttons.zoomOut.disabled = !this.zoom;
    this.place(parts.cursor, cursor);
    this.place(parts.success, this.success?.iteration ?? NaN);
  }

  drawFrame(frame) {
    const { parts, setup } = this;
    parts.perturbed.src = frame.image;
    parts.perturbed.className = frame.tone;
    parts.change.src = frame.change;
    parts.answer.textContent = frame.answer;
    parts.answer.className = `answer ${frame.tone}`;
    parts.rival.textContent = setup.names[frame.runner_up_class];
    for (const field of this.root.querySelectorAll("[data-field]")) {
      const name = field.dataset.field;
      const value = frame[name];
      const unit = name === "distance" && setup.norm === "L∞" ? "/255" : "";
      field.textContent =
        value === null ? "–" : name === "at_bound" ? `${Math.round(100 * value)}%` : value.toFixed(2).replace("-", "−") + unit;
    }
  }

  drawBars(frame) {
    const { names, label, hasDummies, clean } = this.setup;
    // Only differences between logits matter, so bars grow from the run's lowest, not from zero.
    let [low, high] = [Infinity, -Infinity];
    for (const { bars } of [clean, ...this.frames]) {
      for (const [, ...pair] of bars) [low, high] = [Math.min(low, ...pair), Math.max(high, ...pair)];
    }
    const bar = (value, output, className) => {
      const made = element("i", { className, title: `output ${output}: ${value?.toFixed(2)}` });
      made.style.width = `${2 + (98 * (value - low)) / (high - low || 1)}%`;
      if (output === frame.output) made.dataset.top = `◂ ${value?.toFixed(2).replace("-", "−")}`;
      return made;
    };
    this.parts.bars.replaceChildren(
      ...frame.bars.flatMap(([index, real, dummy]) => {
        const tone = index === label ? "tone-true" : index === frame.runner_up_class ? "tone-broken" : "tone-outside";
        const pair = [bar(real, index, tone)];
        if (hasDummies) pair.push(bar(dummy, index + names.length, index === label ? "tone-sink" : `${tone} twin`));
        const name = element("span", { className: tone === "tone-outside" ? "" : "named" }, names[index]);
        return [name, element("div", {}, ...pair)];
      }),
    );
  }

  async drawPlots() {
    const Plotly = await loadPlotly();
    const { plot } = this.parts;
    const state = [this.run, this.shown, this.frames.length, this.zoom].join();
    if (state === this.plotted || !this.frames.length) return;
    const first = !this.plotted;
    this.plotted = state;

    const { figure, clean } = this.setup;
    const frames = this.frames.slice(0, this.shown + 1);
    const iterations = frames.map((frame) => frame.iteration);
    const [from, to] = this.range;
    const traces = figure.data.map((trace) => {
      const values = frames.map((frame) => frame[trace.meta]);
      if (trace.type === "heatmap") return { ...trace, x0: 0, dx: 1, z: [values] };
      if (trace.name !== trace.meta) return { ...trace, x: [this.cleanX, 0], y: [clean[trace.meta], values[0]] };
      const sparse = Math.min(frames.length, to - from) <= 20;
      return { ...trace, x: iterations, y: values, mode: sparse ? "lines+markers" : "lines" };
    });

    // Scaled to the frames fetched ahead too, so that the axis does not jump while playing.
    const logits = [clean, ...this.frames].flatMap((f) => [f.z_true, f.z_dummy ?? f.z_true, f.runner_up]);
    const [low, high] = [Math.min(...logits), Math.max(...logits)];
    const margin = 0.08 * (high - low) || 1;
    const gap = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000].find((size) => (to - from) / size <= 12) ?? 2000;
    const ticks = Array.from({ length: Math.floor(this.last / gap) + 1 }, (_, n) => n * gap);
    const layout = structuredClone(figure.layout);
    Object.assign(layout.xaxis, { range: [from, to], tickvals: [this.cleanX, ...ticks], ticktext: ["clean", ...ticks] });
    layout.yaxis.range = [low - margin, high + 2.5 * margin]; // Room for the success tag.
    await Plotly.react(plot, traces, layout, { staticPlot: true });
    if (first) plot.on("plotly_relayout", (change) => this.adoptZoom(change));
  }

  adoptZoom(change) {
    if (!Object.keys(change).some((key) => key.startsWith("xaxis.range"))) return;
    this.zoom = [...this.parts.plot.layout.xaxis.range];
    this.draw();
  }
}

export default function ({ parentElement, data, setStateValue }) {
  const root = parentElement.querySelector(".player");
  root.player ??= new Player(root);
  root.player.receive(data, setStateValue);
}
