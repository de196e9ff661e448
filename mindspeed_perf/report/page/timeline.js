// The pipeline timeline: a line for each rank, zoomable in time.

const FAMILIES = [
  { title: "Forward", kinds: ["forward", "loss"], colour: [217, 80, 62] },
  { title: "Backward", kinds: ["backward"], colour: [160, 58, 44] },
  { title: "Send, receive and their waits", kinds: ["p2p", "p2p_wait"], colour: [40, 90, 76] },
  { title: "Data wait", kinds: ["data"], colour: [4, 78, 60] },
  {
    title: "Gradient and parameter sync",
    kinds: ["grad_sync", "shared_grad_sync", "param_gather", "param_wait"],
    colour: [24, 88, 58],
  },
  { title: "Optimizer", kinds: ["optimizer"], colour: [265, 58, 64] },
  { title: "Evaluation, checkpoint", kinds: ["evaluate", "checkpoint"], colour: [215, 18, 52] },
  // These may lie across any other span, so they get a strip below the line.
  { title: "Garbage collection, cleaning", kinds: ["gc", "cleaning"], colour: [330, 72, 52], below: true },
  { title: "Your timers", kinds: ["user"], colour: [190, 75, 40], below: true },
];
const OTHER_TIMERS = { title: "Other timers", colour: [220, 22, 60], opacity: 0.18, behind: true };
const LEAST_VIEW_MS = 0.01;

function shade({ colour: [hue, saturation, lightness], opacity = 1 }, darker = 0) {
  return `hsl(${hue} ${saturation}% ${lightness - darker}% / ${opacity})`;
}

function unpackStep(timeline, step) {
  const spans = step.spans.map(([line, style, start, length, microbatch, chunk, onHost]) => {
    const text = timeline.styles[style];
    const family = FAMILIES.find(({ kinds }) => kinds.includes(text.kind)) ?? OTHER_TIMERS;
    const computes = text.kind === "forward" || text.kind === "backward";
    const darker = computes ? (18 * Math.max(chunk, 0)) / Math.max(timeline.chunks - 1, 1) : 0;
    const colour = shade(family, text.kind === "loss" ? -14 : darker);
    return { ...text, line, start, length, microbatch, chunk, onHost, family, computes, colour };
  });
  return {
    number: step.step,
    messages: step.messages.map((ends) => ends.map((index) => spans[index])),
    spans: [...spans.filter((span) => span.family.behind), ...spans.filter((span) => !span.family.behind)],
    end: spans.reduce((end, span) => Math.max(end, span.start + span.length), LEAST_VIEW_MS),
  };
}

class TimelineChart {
  constructor(section, timeline) {
    Object.assign(this, { section, timeline });
    this.lineHeight = clamp(Math.floor(400 / timeline.ranks.length), 20, 44);
    this.plot = new Plot(section.querySelector("canvas"), {
      height: timeline.ranks.length * this.lineHeight + AXIS_HEIGHT,
      left: 136,
      paint: () => this.paint(),
      describe: (x, y) => this.describe(x, y),
      move: (right, down) => this.move(right, down),
    });
    this.listen();
    this.show(0);
  }

  listen() {
    const { canvas, left } = this.plot;
    const on = (selector, type, act) => this.section.querySelector(selector).addEventListener(type, act);
    on("select", "change", (event) => this.show(event.target.selectedIndex));
    on("#zoom-in", "click", () => this.zoom(0.5, 0.5));
    on("#zoom-out", "click", () => this.zoom(2, 0.5));
    on("#zoom-reset", "click", () => this.look(0, Infinity));
    on("canvas", "dblclick", () => this.look(0, Infinity));
    on("canvas", "wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return; // The wheel alone scrolls the page. A pinch counts as Ctrl.
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
      this.zoom(Math.exp(clamp(pixels, -300, 300) / 300), clamp((event.offsetX - left) / this.plot.width, 0, 1));
    });
    on("canvas", "keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const anchor = this.pointedAt ? clamp((this.pointedAt.start - this.start) / this.length, 0, 1) : 0.5;
      if (event.key === "+" || event.key === "=") this.zoom(0.5, anchor);
      else if (event.key === "-") this.zoom(2, anchor);
      else if (event.key === "0") this.look(0, Infinity);
      else if (event.shiftKey && ARROWS[event.key]) this.look(this.start + (ARROWS[event.key][0] * this.length) / 4, this.length);
      else return;
      event.preventDefault();
    });
    on("canvas", "pointerdown", (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.grip = { x: event.clientX, start: this.start };
    });
    on("canvas", "lostpointercapture", () => (this.grip = null));
    on("canvas", "pointermove", (event) => {
      if (!this.grip) return;
      this.look(this.grip.start - ((event.clientX - this.grip.x) * this.length) / this.plot.width, this.length);
    });
  }

  /** The place in the list of a step from `first` to `last`, or -1 if the page holds none. */
  find([first, last]) {
    return this.timeline.steps.findIndex(({ step }) => first <= step && step <= last);
  }

  open(index) {
    this.show(index);
    this.section.scrollIntoView();
    this.plot.canvas.focus();
  }

  show(index) {
    this.section.querySelector("select").selectedIndex = index;
    this.step = unpackStep(this.timeline, this.timeline.steps[index]);
    this.pointedAt = undefined;
    const present = new Set(this.step.spans.map((span) => span.family));
    const entries = [...FAMILIES, OTHER_TIMERS].filter((family) => present.has(family)).map((family) => {
      const [entry, swatch] = [document.createElement("li"), document.createElement("i")];
      swatch.style.background = shade(family);
      entry.append(swatch, family.title);
      return entry;
    });
    this.section.querySelector(".legend").replaceChildren(...entries);
    this.look(0, Infinity);
  }

  /** Keeps the moment at `anchor`, a share of the width, in place. */
  zoom(factor, anchor) {
    const length = Math.max(this.length * factor, LEAST_VIEW_MS);
    this.look(this.start + anchor * (this.length - length), length);
  }

  look(start, length) {
    this.length = Math.min(length, this.step.end);
    this.start = clamp(start, 0, this.step.end - this.length);
    this.plot.cursor = undefined;
    this.section.querySelector("output").textContent =
      `${formatted(this.start)} to ${formatted(this.start + this.length)} ms`;
    this.plot.draw();
  }

  x(ms) {
    return this.plot.left + ((ms - this.start) / this.length) * this.plot.width;
  }

  /** Where a span is painted, cut to the view; nothing if it lies outside. */
  area(span) {
    const { left, width } = this.plot;
    const [from, to] = [Math.max(this.x(span.start), left), Math.min(this.x(span.start + span.length), left + width)];
    if (to < from) return undefined;
    const [top, height] = span.family.below ? [this.lineHeight - 6, 4] : [2, this.lineHeight - 9];
    return [from, span.line * this.lineHeight + top, Math.max(to - from, 0.3), height];
  }

  paint() {
    const { plot, lineHeight } = this;
    for (const ms of ticks(this.start, this.start + this.length, plot.width / 90)) {
      plot.box(plot.rule, Math.round(this.x(ms)), 0, 1, plot.bottom);
      plot.labelBelow(`${formatted(ms, 9)} ms`, this.x(ms));
    }
    this.timeline.ranks.forEach(({ rank, stage }, line, ranks) => {
      plot.labelRank(stage, rank, (line + 0.5) * lineHeight - 2);
      if (stage < ranks[line - 1]?.stage) plot.box(plot.quiet, 0, line * lineHeight - 1, plot.left + plot.width, 1);
    });
    const numbers = [];
    for (const span of this.step.spans) {
      const area = this.area(span);
      if (!area) continue;
      const [x, y, width, height] = area;
      // Pointing at a microbatch fades the others, which shows its way through the stages.
      const faded = this.pointedAt?.computes && span.microbatch !== this.pointedAt.microbatch;
      plot.pen.globalAlpha = faded ? 0.35 : 1;
      plot.box(span.colour, x, y, width > 4 ? width - 1 : width, height);
      const label = span.computes && span.microbatch >= 0 ? String(span.microbatch) : "";
      if (label && width > 4 + 7 * label.length) numbers.push([label, x + width / 2, y + height / 2 + 1]);
    }
    plot.pen.globalAlpha = 1;
    for (const number of numbers) plot.text(...number, "center", "#fff");
    if (this.pointedAt) this.outline(this.pointedAt);
  }

  /** Frames a span, and the other end of each of its messages. */
  outline(span) {
    const { pen } = this.plot;
    const centre = ([x, y, width, height]) => [x + width / 2, y + height / 2];
    const own = this.area(span);
    if (!own) return;
    pen.beginPath();
    pen.rect(...own);
    for (const [sender, receiver] of this.step.messages) {
      const other = (sender === span && this.area(receiver)) || (receiver === span && this.area(sender));
      if (!other) continue;
      pen.rect(...other);
      pen.moveTo(...centre(own));
      pen.lineTo(...centre(other));
    }
    pen.strokeStyle = this.plot.ink;
    pen.stroke();
  }

  /** Along a line span by span, or to the span on the next line that starts nearest. The view follows. */
  move(right, down) {
    const from = this.pointedAt ?? { line: 0, start: this.start };
    const spansOn = (line) =>
      this.step.spans.filter((span) => span.line === line).sort((one, other) => one.start - other.start);
    let line = clamp(from.line + down, 0, this.timeline.ranks.length - 1);
    if (!spansOn(line).length) line = (this.pointedAt ?? this.step.spans[0]).line;
    const spans = spansOn(line);
    const distances = spans.map((span) => Math.abs(span.start - from.start));
    const place = spans.includes(from) ? spans.indexOf(from) + right : distances.indexOf(Math.min(...distances));
    const span = (this.pointedAt = spans[clamp(place, 0, spans.length - 1)]);
    if (!this.area(span)) this.look(span.start - this.length / 2, this.length);
    const [x, y, width, height] = this.area(span);
    return [x + width / 2, y + height, this.lines(span)];
  }

  describe(x, y) {
    const line = Math.floor(y / this.lineHeight);
    const span = this.step.spans.filter((candidate) => {
      const area = !this.grip && candidate.line === line && this.area(candidate);
      return area && x >= area[0] - 1 && x <= area[0] + area[2] + 1 && y >= area[1] && y <= area[1] + area[3];
    }).pop();
    if (span !== this.pointedAt) {
      this.pointedAt = span;
      this.plot.draw();
    }
    return span && this.lines(span);
  }

  lines(span) {
    const { rank, stage, host } = this.timeline.ranks[span.line];
    const numbers = ["microbatch", "chunk"].filter((key) => span[key] >= 0).map((key) => `${key} ${span[key]}`);
    return [
      span.name,
      `${formatted(span.length)} ms from ${formatted(span.start)} ms${span.onHost ? ", on the host" : ""}`,
      numbers.join(", "),
      span.peers,
      span.marks,
      `rank ${rank}, stage ${stage}${hostText(host, this.step.number)}`,
    ];
  }
}

const TIMELINE = DATA.timeline && new TimelineChart(document.getElementById("timeline"), DATA.timeline);
