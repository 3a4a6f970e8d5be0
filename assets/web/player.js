// Plays the frames of one attack in the markup of player.html. It needs shared.js, figure.js,
// player_plots.js and player_saving.js, and no server:
//
//   new Player(root).show(recording)        // recording is Frames.recording(), as JSON
//
// live_player.js feeds it frames as they are computed. Every word comes with the frames.

const FRAME_MS = 70;
const PLAY_AHEAD = 20;
const EVERYTHING = 1e6;
const TAP_PIXELS = 8;
const ZOOM_KEYS = { "+": "zoomIn", "=": "zoomIn", "-": "zoomOut", "−": "zoomOut" };

class Player {
  constructor(root) {
    this.root = root;
    this.parts = partsOf(root);
    this.buttons = Object.fromEntries([...root.querySelectorAll("[data-action]")].map((b) => [b.dataset.action, b]));
    for (const [action, button] of Object.entries(this.buttons)) button.onclick = () => this.press(action);
    const { slider, chart, plot } = this.parts;
    slider.oninput = () => this.scrubTo(Number(slider.value));
    this.followDrags(chart);
    this.followKeys();
    this.followRoom();
    followWidth(chart, plot);
    this.parts.save.replaceChildren(saveButtons("attack", () => plotsForPrint(this), () => plotRows(this)));
    this.parts.saveBars.replaceChildren(saveButtons("logits", () => barsForPrint(this), () => barRows(this)));
    new ResizeObserver(() => this.setup && chart.clientWidth && this.draw()).observe(chart);
  }

  // A finger may be scrolling the page, so it counts once it moves sideways, or lifts in a tap.
  followDrags(chart) {
    let touchedAt = null;
    chart.onpointerdown = (event) => {
      chart.setPointerCapture(event.pointerId);
      touchedAt = event.pointerType === "mouse" ? null : event;
      if (!touchedAt) this.scrubTo(this.iterationAt(event));
    };
    chart.onpointermove = (event) => {
      if (!chart.hasPointerCapture(event.pointerId)) return;
      const [across, down] = ["screenX", "screenY"].map((axis) => Math.abs(event[axis] - touchedAt?.[axis]));
      if (across > Math.max(down, TAP_PIXELS)) touchedAt = null;
      if (!touchedAt) this.scrubTo(this.iterationAt(event));
    };
    // When the browser takes a touch for scrolling, it cancels it, and this never comes.
    chart.onpointerup = (event) => touchedAt && this.scrubTo(this.iterationAt(event));
  }

  followKeys() {
    const zoom = (event) => {
      if (!this.root.isConnected) return removeEventListener("keydown", zoom);
      const isForUs = !event.target.matches("input:not([type=range]), textarea, select") && this.root.offsetParent;
      if (isForUs && ZOOM_KEYS[event.key] && !(event.ctrlKey || event.metaKey || event.altKey)) this.press(ZOOM_KEYS[event.key]);
    };
    addEventListener("keydown", zoom);
  }

  // The plots fill the window below whatever stands above the player, which comes and goes.
  followRoom() {
    const page = this.root.closest(".site, [data-testid=stMainBlockContainer]");
    const measure = () => {
      const above = this.root.getBoundingClientRect().top - page.getBoundingClientRect().top;
      this.root.style.setProperty("--above", `${above}px`);
    };
    if (page) new ResizeObserver(() => requestAnimationFrame(measure)).observe(page);
  }

  // Frames

  show({ setup, frames }, place) {
    this.begin(setup, place);
    this.add(0, frames, true);
  }

  // A place is the iteration to show and the last one drawn. With none, it opens on the result.
  begin(setup, place) {
    Object.assign(this, { setup, frames: [], done: false, error: null, zoom: null, plotted: null });
    this.introduce();
    this.moveTo(place);
  }

  add(start, frames, done) {
    frames.forEach((frame, offset) => (this.frames[start + offset] = frame));
    this.done ||= done;
    this.catchUp();
  }

  // For whoever feeds it: the frames up to an iteration are wanted, and the user has moved.
  fetchUpTo(iteration) {}
  moved() {}

  get place() {
    return { iteration: this.cursor, drawn: this.shown };
  }

  moveTo(place) {
    Object.assign(this, { shown: 0, cursor: 0 });
    const { iteration, drawn } = place ?? { iteration: EVERYTHING, drawn: EVERYTHING };
    this.goTo(iteration, drawn);
  }

  // Move towards the iteration that the user wants, as far as there are frames for it.
  catchUp() {
    if (this.goal && this.frames.length) {
      const { iteration, drawn } = this.goal;
      const newest = this.frames.length - 1;
      this.cursor = Math.min(iteration, newest);
      this.shown = Math.max(this.shown, Math.min(drawn, newest));
      if (this.done && iteration === EVERYTHING && this.success) this.cursor = this.success.iteration;
      if (this.done || newest >= drawn) this.goal = null;
      else this.fetchUpTo(drawn);
    }
    this.draw();
  }

  get success() {
    return this.frames.slice(0, this.shown + 1).find((frame) => frame.success);
  }

  get atEnd() {
    return this.done && this.cursor === this.frames.length - 1;
  }

  get frame() {
    return this.frames[this.cursor] ?? this.setup.clean;
  }

  // The buttons

  press(action) {
    if (!this.setup) return;
    this.touched = true;
    this[action]();
  }

  goTo(iteration, drawn = iteration) {
    this.pause();
    this.goal = { iteration, drawn: Math.max(iteration, drawn) };
    this.catchUp();
  }

  step() {
    this.goTo(Math.min((this.goal?.iteration ?? this.cursor) + 1, EVERYTHING));
  }

  back() {
    this.scrubTo(this.cursor - 1);
  }

  end() {
    this.goTo(EVERYTHING);
  }

  reset() {
    this.zoom = null;
    this.moveTo({ iteration: 0, drawn: 0 });
  }

  scrubTo(iteration) {
    if (!this.setup) return;
    this.touched = true;
    this.goTo(Math.max(-1, Math.min(iteration, this.shown)));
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
    return this.zoom ? -1 : -Math.max(1, this.last * Math.max(1 / 18, 48 / this.parts.chart.clientWidth));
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

  pin(marker, iteration) {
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
    parts.original.src = setup.clean.image;
    for (const [name, text] of Object.entries(setup.captions)) parts[name].textContent = text;
    parts.states.replaceChildren(...setup.legend.map(([tone, word]) => element("span", { className: `swatch ${tone}` }, word)));
    for (const part of this.root.querySelectorAll("[data-needs]")) part.hidden = !setup.has[part.dataset.needs];
    for (const readout of this.root.querySelectorAll("[data-axis]")) {
      const above = layout[readout.dataset.axis].domain[1];
      readout.style.bottom = `calc(${layout.margin.b}px + ${above} * (100% - ${layout.margin.b}px))`;
    }
  }

  draw() {
    this.drawing ??= requestAnimationFrame(() => {
      this.drawing = null;
      if (!this.frames.length && !this.error) return;
      const { frame } = this;
      this.drawControls(frame);
      this.drawFrame(frame);
      drawBars(this.parts.bars, frame, [this.setup.clean, ...this.frames]);
      drawPlots(this);
      if (this.touched && !this.goal) this.moved();
    });
  }

  drawControls(frame) {
    const { parts, buttons, cursor } = this;
    const verdict = this.error
      ? { tone: "tone-none", headline: "The attack cannot run.", detail: this.error }
      : frame.verdict;
    parts.verdict.className = `banner ${verdict.tone}`;
    parts.headline.textContent = verdict.headline;
    parts.detail.textContent = verdict.detail;
    parts.slider.max = this.last;
    parts.slider.value = cursor;
    parts.position.textContent = cursor < 0 ? "Clean image" : (frame.position ?? `Iteration ${cursor} of ${this.setup.steps && this.last}`);
    buttons.play.textContent = this.timer ? "Pause" : "Play";
    buttons.back.disabled = cursor < 0;
    buttons.step.disabled = this.atEnd;
    buttons.end.disabled = this.done && this.shown === this.frames.length - 1;
    buttons.zoomOut.disabled = !this.zoom;
    this.pin(parts.cursor, cursor);
    this.pin(parts.success, this.success?.iteration ?? NaN);
  }

  drawFrame(frame) {
    const { parts, setup } = this;
    parts.perturbed.src = frame.image;
    parts.perturbed.className = frame.tone;
    parts.change.src = frame.change;
    parts.answer.textContent = frame.answer;
    parts.answer.className = `answer ${frame.tone}`;
    parts.rival.textContent = frame.rival;
    for (const field of this.root.querySelectorAll("[data-field]")) {
      const name = field.dataset.field;
      const value = frame[name];
      const unit = name === "distance" ? setup.unit : "";
      field.textContent =
        value === null ? "–" : name === "at_bound" ? `${Math.round(100 * value)}%` : value.toFixed(2).replace("-", "−") + unit;
    }
  }
}
