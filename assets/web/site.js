// The static site. The URL's fragment says what to show, such as
// #view=attack&defense=0&image=2&attack=dawa&iteration=5, and each link keeps what it does not name.

const VIEWS = ["lesson", "attack", "sink"];
const NO_PLACE = { iteration: null, drawn: null };
const part = (id) => document.getElementById(id);

async function recorded(name) {
  const script = await runScript(`recordings/${name}.js`);
  script.remove();
  return script.packed;
}

window.findPlotly = async () => unpackScript(await recorded("plotly"));

class Site {
  constructor(catalogue, questions) {
    Object.assign(this, { catalogue, questions, loaded: {} });
    this.attacks = [...document.querySelectorAll("[data-link^=attack]")].map((link) => link.dataset.link.split("=")[1]);
    this.player = new Player(document.querySelector("section > .player"));
    this.player.moved = () => this.keepIteration();
    this.lesson = new Lesson(document.querySelector(".lesson"), {
      turn: (step) => this.go({ step }),
      open: (view) => this.go({ view, image: null, attack: null, ...NO_PLACE }),
    });
    part("defense").onchange = (event) => this.go({ defense: event.target.value, image: null, ...NO_PLACE });
    addEventListener("hashchange", () => this.show());
    this.show();
  }

  // Whatever a link holds, this is something that the site has.
  readUrl() {
    const asked = (this.asked = Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
    const among = (list, value, usual) => (/^\d+$/.test(value) && value < list.length ? Number(value) : usual);
    const defense = among(this.catalogue, asked.defense, 0);
    const { thumbnails, opening } = this.catalogue[defense];
    const view = VIEWS.includes(asked.view) ? asked.view : "lesson";
    return {
      defense,
      view,
      image: among(thumbnails, asked.image, opening[view]),
      attack: this.attacks.includes(asked.attack) ? asked.attack : "dawa",
    };
  }

  link(changes) {
    return `#${new URLSearchParams(Object.entries({ ...this.asked, ...changes }).filter(([, value]) => value !== null))}`;
  }

  go(changes) {
    location.hash = this.link(changes);
  }

  keepIteration() {
    if (this.place.view !== "attack" || this.loaded.attack !== this.nameOf("attack")) return;
    const { iteration, drawn } = this.player.place;
    Object.assign(this.asked, { iteration, drawn: drawn < this.player.frames.length - 1 ? drawn : null });
    this.drawLinks();
    // Safari refuses a page that rewrites its URL more than 100 times in 10 seconds.
    clearTimeout(this.resting);
    this.resting = setTimeout(() => history.replaceState(null, "", this.link({})), 120);
  }

  nameOf(view) {
    const { defense, image, attack } = this.place;
    return { lesson: `${defense}-lesson`, attack: `${defense}-${image}-${attack}`, sink: `${defense}-${image}-sink` }[view];
  }

  async show() {
    clearTimeout(this.resting);
    this.player.pause();
    this.player.touched = false;
    const place = (this.place = this.readUrl());
    const [view, name] = [place.view, this.nameOf(place.view)];
    this.drawFrame();
    let content;
    try {
      if (this.loaded[view] !== name) {
        const packed = await recorded(name);
        content = await (view === "attack" ? unpackRecording(packed) : unpack(packed).json());
      }
    } catch {
      content = null;
    }
    if (this.place !== place) return; // The reader has moved on.
    part("missing").hidden = content !== null;
    for (const each of document.querySelectorAll("[data-in]")) {
      each.hidden = !each.dataset.in.includes(view) || (content === null && each.matches("section"));
    }
    if (content === null) return;
    this.loaded[view] = name;
    if (view === "lesson") this.lesson.show(content ?? this.lesson.lesson, this.asked.step);
    if (view === "attack") this.showAttack(content);
    if (view === "sink" && content) this.showSink(content);
    this.drawGallery();
    this.drawLinks();
  }

  showAttack(recording) {
    const [iteration, drawn] = [parseInt(this.asked.iteration), parseInt(this.asked.drawn)];
    const place = iteration >= -1 ? { iteration, drawn: drawn >= 0 ? drawn : EVERYTHING } : null;
    if (recording) this.player.show(recording, place);
    else this.player.moveTo(place);
  }

  showSink({ markup, figures }) {
    for (const plot of part("sink").querySelectorAll(".js-plotly-plot")) window.Plotly.purge(plot);
    part("sink").innerHTML = markup; // The server's templates have escaped everybody's text.
    for (const [name, figure] of Object.entries(figures)) drawFigure(part("sink").querySelector(`[data-figure=${name}]`), figure, name);
  }

  drawFrame() {
    const { name, settings, sinkQuestion } = this.catalogue[this.place.defense];
    part("question").textContent = this.questions[this.place.view] ?? sinkQuestion;
    document.title = `${part("question").textContent} · DAWA Lab`;
    part("settings").textContent = this.place.view === "lesson" ? "Every figure is a real run, recorded." : `Real runs, recorded on ${name}: ${settings}`;
    part("defense").value = this.place.defense;
  }

  drawGallery() {
    const { thumbnails, legend } = this.catalogue[this.place.defense];
    if (this.place.view === "lesson") return;
    const choices = thumbnails.map((thumbnail, n) => ({ ...thumbnail, value: String(n), selected: n === this.place.image }));
    // A new image is there to be stepped through.
    const start = this.place.view === "attack" ? { iteration: 0, drawn: 0 } : NO_PLACE;
    drawThumbnails(part("strip"), choices, (image) => this.go({ image, ...start }));
    part("legend").innerHTML = legend;
  }

  drawLinks() {
    for (const link of document.querySelectorAll("[data-link]")) {
      const changes = Object.fromEntries(new URLSearchParams(link.dataset.link));
      link.href = this.link(changes);
      link.ariaCurrent = Object.entries(changes).every(([name, value]) => this.place[name] === value) ? "page" : null;
    }
  }
}
