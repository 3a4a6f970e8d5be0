// Shows a lesson in the markup of lesson.html. It needs shared.js, figure.js and player_plots.js,
// and no server. Every word and number comes with the lesson, from views/lesson.
//
//   new Lesson(root, { turn(step) {}, open(view) {} }).show(lesson, step)

// A student's answers last as long as the tab. They stay out of the URL, so that a link gives nothing away.
// A browser may forbid storage, and they then last as long as the page.
function storedGuesses(lesson) {
  try {
    return JSON.parse(sessionStorage.getItem(`dawa lesson ${lesson.key}`)) ?? {};
  } catch {
    return {};
  }
}

function storeGuesses(lesson, guesses) {
  try {
    sessionStorage.setItem(`dawa lesson ${lesson.key}`, JSON.stringify(guesses));
  } catch {}
}

// These are markup, in which the server has escaped everybody else's text.
function drawProse(box, paragraphs) {
  box.replaceChildren(...paragraphs.map((innerHTML) => element("p", { innerHTML })));
}

class Lesson {
  constructor(root, { turn, open }) {
    this.turn = turn;
    const parts = (this.parts = partsOf(root));
    for (const button of root.querySelectorAll("[data-view]")) button.onclick = () => open(button.dataset.view);
    parts.previous.onclick = () => this.turnTo(this.step - 1);
    parts.next.onclick = () => this.turnTo(this.step + 1);
    parts.restart.onclick = () => this.restart();
    parts.slider.oninput = () => this.drawSlide();
  }

  // Steps count from 1, as they do in links.
  show(lesson, step) {
    if (lesson !== this.lesson) Object.assign(this, { lesson, guesses: storedGuesses(lesson), step: null });
    step = Math.min(Math.max(parseInt(step) || 1, 1), lesson.chapters.length);
    if (step === this.step) return;
    this.step = step;
    this.drawChapter();
  }

  turnTo(step) {
    this.show(this.lesson, step);
    this.turn(this.step);
    this.parts.title.focus({ preventScroll: true });
    this.parts.steps.scrollIntoView({ block: "nearest" });
  }

  restart() {
    storeGuesses(this.lesson, (this.guesses = {}));
    this.step = null;
    this.turnTo(1);
  }

  get chapter() {
    return this.lesson.chapters[this.step - 1];
  }

  drawChapter() {
    const { parts, chapter, lesson } = this;
    const link = ({ name }, n) => {
      const properties = { onclick: () => this.turnTo(n + 1), ariaCurrent: n + 1 === this.step ? "step" : null };
      return element("button", { ...properties, ariaLabel: `Step ${n + 1}: ${name}` }, element("b", {}, n + 1), element("span", {}, name));
    };
    parts.steps.replaceChildren(...lesson.chapters.map(link));
    parts.note.textContent = lesson.note;
    for (const name of ["title", "caption"]) parts[name].textContent = chapter[name];
    drawProse(parts.paragraphs, chapter.paragraphs);
    parts.choices.replaceChildren(...chapter.choices.map((text, n) => element("button", { onclick: () => this.predict(n) }, text)));
    parts.knobName.textContent = chapter.slider;
    Object.assign(parts.slider, { max: chapter.slides.length - 1, value: chapter.opening });
    parts.figure.replaceChildren(element("div", { className: "plot" }));
    parts.previous.hidden = this.step === 1;
    parts.next.hidden = this.step === lesson.chapters.length;
    parts.next.textContent = `Next: ${lesson.chapters[this.step]?.name}`;
    this.drawPrediction();
  }

  predict(choice) {
    this.guesses[this.step] ??= choice;
    storeGuesses(this.lesson, this.guesses);
    this.drawPrediction();
    this.parts.outcome.scrollIntoView({ block: "nearest", behavior: "smooth" });
  }

  drawPrediction() {
    const { parts, chapter } = this;
    this.revealed = this.step in this.guesses;
    parts.restart.hidden = !Object.keys(this.guesses).length;
    parts.knob.hidden = !this.revealed || chapter.slides.length < 2;
    parts.moral.hidden = !this.revealed;
    parts.farewell.hidden = !this.revealed || !parts.next.hidden;
    parts.next.className = this.revealed ? "primary" : "";
    this.drawSlide();
  }

  // The question, its tick and its moral are those of the figure that the slider shows.
  drawAnswer() {
    const { parts, chapter, revealed } = this;
    const guess = this.guesses[this.step];
    const { question, right, moral } = chapter.slides[parts.slider.value].answer;
    const asked = chapter.slides[chapter.opening].answer;
    const isAsked = question === asked.question && right === asked.right;
    parts.question.textContent = question.replace(" = ", "\u00a0=\u00a0");
    drawProse(parts.moral, moral);
    [...parts.choices.children].forEach((button, n) => {
      Object.assign(button, { ariaPressed: String(isAsked && n === guess), ariaDisabled: String(revealed) });
      button.classList.toggle("right", revealed && n === right);
    });
    let feedback = guess === right ? "You were right." : "Not this time. The tick marks what happened.";
    if (!isAsked) feedback = `Your prediction was for ${chapter.asked}, and it was ${guess === asked.right ? "right" : "wrong"}.`;
    parts.feedback.textContent = revealed ? feedback : "Choose one, and the figure will show what happens.";
  }

  drawSlide() {
    const { parts, chapter } = this;
    this.drawAnswer();
    const { position, sentence, subject, figure, stages } = this.revealed ? chapter.slides[parts.slider.value] : chapter.before;
    parts.setting.textContent = parts.slider.ariaValueText = position;
    Object.assign(parts.outcome, { hidden: !sentence, className: `banner ${sentence?.tone}` });
    for (const name of ["headline", "detail"]) parts[name].textContent = sentence?.[name];
    parts.stages.innerHTML = stages;
    parts.subject.hidden = !subject;
    parts.figure.hidden = !figure;
    if (figure) drawFigure(parts.figure.firstChild, figure, `lesson-${this.step}`);
    if (!subject) return;
    for (const name of ["original", "change", "image"]) parts[name].src = subject[name];
    parts.image.className = subject.tone;
    drawBars(parts.bars, subject, chapter.slides.map((slide) => slide.subject));
  }
}
